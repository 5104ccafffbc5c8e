from functools import partial

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from ivon import IVON

from bayesfed.client.stock import train_round
from digits_app import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model = task.make_model()
    loader, _ = task.load_data(context.node_config)
    optimizer = IVON(model.parameters(), lr=0.1, ess=len(loader.dataset))
    loop = partial(task.train, model, optimizer, loader)
    name = f"site-{context.node_config['partition-id']}"
    return train_round(message, model, optimizer, loop, name=name, rows=len(loader.dataset))


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """As under FedAvg: the arrays are the model at the posterior's mean."""
    model = task.make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    _, loader = task.load_data(context.node_config)
    metrics = {"accuracy": task.accuracy(model, loader), "num-examples": len(loader.dataset)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
