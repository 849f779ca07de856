"""The ServerApp. It calls the computations as a simulation would, with each site's data in place of a list."""

import json
from pathlib import Path

from flwr.serverapp import ServerApp
from programs import plain_mean, secure_mean, train

import rewriter as rw

app = ServerApp()


@app.main()
def main(grid, context):
    with rw.flower_runtime(grid, wait_for=3, timeout=120) as sites:
        flights = sites.data()
        results = {
            "sites": sites.names,
            "plain": plain_mean(flights),
            "secure": secure_mean(flights),
            "weights": train(flights),
        }
    Path(context.run_config["results"]).write_text(json.dumps(results))
