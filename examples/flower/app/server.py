"""The ServerApp. It calls the computations as a simulation would, with each site's data in place of a list."""

import json
from pathlib import Path

from flwr.serverapp import ServerApp
from programs import plain_mean, secure_mean

import rewriter as rw

app = ServerApp()


@app.main()
def main(grid, context):
    with rw.flower_runtime(grid, wait_for=3, timeout=120) as sites:
        results = {"sites": sites.names, "plain": plain_mean(sites.data()), "secure": secure_mean(sites.data())}
    Path(context.run_config["results"]).write_text(json.dumps(results))
