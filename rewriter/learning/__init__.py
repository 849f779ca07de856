"""Federated training from small parts. Each is ordinary code on rewriter's public names."""

from rewriter.learning.aggregators import Aggregated, Aggregator, finite, mean, median, secure_mean, trimmed_mean
from rewriter.learning.clipping import adaptive, clipped, zeroed
from rewriter.learning.evaluation import evaluation
from rewriter.learning.fed_avg import fed_avg, fed_prox
from rewriter.learning.fed_sgd import fed_sgd
from rewriter.learning.loop import Run, train
from rewriter.learning.optimizers import Optimizer, adagrad, adam, cosine_decay, exponential_decay, sgd, yogi
from rewriter.learning.privacy import epsilon, private_mean
from rewriter.learning.rounds import Process, State
from rewriter.learning.sampling import poisson, uniform
from rewriter.learning.scaffold import scaffold
from rewriter.learning.trees import tree_map

__all__ = [
    "Aggregated",
    "Aggregator",
    "Optimizer",
    "Process",
    "Run",
    "State",
    "adagrad",
    "adam",
    "adaptive",
    "clipped",
    "cosine_decay",
    "epsilon",
    "evaluation",
    "exponential_decay",
    "fed_avg",
    "fed_prox",
    "fed_sgd",
    "finite",
    "mean",
    "median",
    "poisson",
    "private_mean",
    "scaffold",
    "secure_mean",
    "sgd",
    "train",
    "tree_map",
    "trimmed_mean",
    "uniform",
    "yogi",
    "zeroed",
]
