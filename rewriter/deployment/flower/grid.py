"""A ServerApp's grid, as the transport to the sites."""

import time
from collections.abc import Mapping

from flwr import app
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from rewriter.deployment.flower.messages import from_records, to_records
from rewriter.deployment.protocol import Message
from rewriter.deployment.roster import POLL_SECONDS

# A request that nobody waits for expires, so that a slow site can catch up. Clocks may differ by this many seconds.
_SKEW = 60

# An error's own text is the site's, and is not shown.
_FAULTS = {
    ErrorCode.NODE_UNAVAILABLE: "lost its connection",
    ErrorCode.INVALID_FAB: "has not approved this app bundle",
    ErrorCode.LOAD_CLIENT_APP_EXCEPTION: "could not load the ClientApp; its log says why",
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION: "failed in the ClientApp; its log says why",
    ErrorCode.CLIENT_APP_CRASHED: "crashed",
}


class GridTransport:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def connected(self) -> dict[int, str]:
        return {node.node_id: node.name for node in self._grid.get_nodes()}

    def exchange(self, requests: Mapping[int, Message], timeout: float) -> dict[int, Message | str]:
        messages = [
            app.Message(to_records(request), site, app.MessageType.QUERY, ttl=timeout + _SKEW)
            for site, request in requests.items()
        ]
        outcomes: dict[int, Message | str] = dict.fromkeys(requests, "could not be sent the request")
        waiting = {id_: site for id_, site in zip(self._grid.push_messages(messages), requests) if id_}
        deadline = time.monotonic() + timeout
        while True:
            is_late = time.monotonic() >= deadline
            for reply in self._grid.pull_messages(list(waiting)) if waiting else ():
                site = waiting.get(reply.metadata.reply_to_message_id)
                # An error may come from the SuperLink, but content counts only from the site that was asked, and once.
                if site is not None and (reply.has_error() or reply.metadata.src_node_id == site):
                    del waiting[reply.metadata.reply_to_message_id]
                    outcomes[site] = _outcome(reply)
            if is_late or not waiting:
                return outcomes | dict.fromkeys(waiting.values(), f"did not answer within {timeout:g} s")
            time.sleep(min(POLL_SECONDS, timeout))


def _outcome(reply: app.Message) -> Message | str:
    if reply.has_error():
        return _FAULTS.get(reply.error.code, f"gave no reply (Flower's error {reply.error.code})")
    return from_records(reply.content) or "sent something that is not a reply of rewriter's ClientApp"
