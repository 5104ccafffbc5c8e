"""Flower's runtime in miniature, for what does not need its seconds a message.

It is a plain `Grid`, as a SuperLink's is, and knows of a node only its id. Each message is copied,
and answered by the real ClientApp with a new `Context`.
"""

import copy

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

from bayesfed.wire import flower


class StandIn(Grid):
    def __init__(self, app, node_configs, run_config=None):
        self.app, self.nodes = app, dict(enumerate(node_configs, 100))
        self.run_config, self.sent, self._replies = run_config or {}, [], {}
        self._run = flower.standalone_run()

    run = property(lambda self: self._run)
    set_run = create_message = None

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = [flower.stamp(message) for message in messages]
        for message in messages:  # A second pass, as on a SuperLink.
            self.sent.append(message)
            self._replies[message.metadata.message_id] = self._answer(copy.deepcopy(message))
        return ids

    def _answer(self, message):
        node = message.metadata.dst_node_id
        try:
            return self.app(
                message, Context(0, node, self.nodes[node], RecordDict(), self.run_config)
            )
        except Exception as error:
            return Message(Error(flower.HANDLER_RAISED, str(error)), reply_to=message)

    def pull_messages(self, message_ids):
        return [self._replies.pop(asked) for asked in message_ids]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))
