"""Reads programs that TensorFlow Federated serialised. Only `files` and `limits` work without protobuf.

    file --files--> bytes --messages--> Computation --computations--> term
                                             `-- GraphDef --graphs--> nodes --execution, operations/--> Section

A TensorFlow graph is translated by running it on terms in place of arrays. Calls are inlined, what is constant is
computed at once, and variables, iterators and assertions become plain values that pass through branches and loops.
"""
