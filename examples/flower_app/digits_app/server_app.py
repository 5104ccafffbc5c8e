from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from safetensors.torch import save_file

from bayesfed.strategies import BayesADMM, FedIvon
from digits_app import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = {"bayes-admm": BayesADMM, "fedivon": FedIvon}[config["strategy"]](local_epochs=5)
    arrays = ArrayRecord(task.make_model().state_dict())
    strategy.start(grid=grid, initial_arrays=arrays, num_rounds=config["rounds"])
    if config["out"]:
        save_file(strategy.posterior(), config["out"])
