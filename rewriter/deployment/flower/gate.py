"""A SuperNode that runs only the app bundles that its operator has approved.

Flower would install and run whatever bundle the server sends, and checks signatures only with its hosted service. So
the SuperNode runs with `--isolation process`, under which it starts nothing, and a thread here takes its tasks. That
also spares each message the start of a process. It uses parts of Flower that are not public.
"""

import contextlib
import hashlib
import secrets
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.cli.flower_supernode import flower_supernode
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from rewriter.deployment.flower.bundles import LoadedBundle
from rewriter.deployment.flower.client_app import admitted_under
from rewriter.deployment.roster import POLL_SECONDS
from rewriter.deployment.site import log
from rewriter.deployment.site_settings import read_settings

_LOOPBACK = "127.0.0.1"
_loaded = LoadedBundle()


def serve(settings: Path, supernode_options: Sequence[str]) -> None:
    """Runs until the process is told to stop. The settings are read again for each message."""
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port = probe.getsockname()[1]
    # Other users of the machine can reach the port, and the secret keeps them from taking its tasks.
    secret = secrets.token_bytes(32)
    with tempfile.TemporaryDirectory() as folder:
        (secret_file := Path(folder, "secret")).write_bytes(secret)
        ours = {"isolation": "process", "host": _LOOPBACK, "port": port, "superexec-auth-secret-file": secret_file}
        # Ours come last, so that none can be overridden.
        sys.argv = ["flower-supernode", *supernode_options, *(f"--{name}={value}" for name, value in ours.items())]
        threading.Thread(target=_take_tasks, args=(settings, port, secret, secret_file), daemon=True).start()
        flower_supernode()


def handle(message: Message, context: Context, bundle: bytes, settings_path: Path) -> Message:
    """The reply of the bundle's ClientApp, if the bundle is approved. An error's text stays in the site's log."""
    try:
        settings, digest = read_settings(settings_path), hashlib.sha256(bundle).hexdigest()
        if digest not in (settings.bundles or ()):
            log.error("This site has not approved the app bundle whose digest is %s.", digest)
            return Message(Error(ErrorCode.INVALID_FAB, "The site has not approved this bundle."), reply_to=message)
        token = admitted_under.set(settings)
        try:
            return _loaded.client_app(bundle)(message, context)
        finally:
            admitted_under.reset(token)
    except (Exception, SystemExit):
        log.exception("This site could not run the ClientApp.")
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "See the site's log."), reply_to=message)


def _take_tasks(settings: Path, port: int, secret: bytes, secret_file: Path) -> None:
    methods = frozenset({"/flwr.proto.Runtime/AcquireTask"})
    client = _connect(port, SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods))
    while not _is_listening(port):
        time.sleep(POLL_SECONDS)
    secret_file.unlink()
    while True:
        try:
            # A SuperNode waits for the reply to each message, so a task of any type is taken, if only to refuse it.
            taken = client.AcquireTask(AcquireTaskRequest(supported_task_types=list(TaskType)))
            if taken.token:
                _run_task(settings, _connect(port, RuntimeTokenHttpInterceptor(taken.token)))
        except Exception:
            log.exception("This site could not finish a task.")
        time.sleep(POLL_SECONDS)


def _run_task(settings: Path, client: RuntimeHttpClient) -> None:
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
    with contextlib.closing(client):
        heartbeat.start()
        try:
            message, context, _, bundle = pull_task_input(client)
            push_message(client, handle(message, context, bundle.content, settings), context)
        finally:
            heartbeat.stop()
        push_task_output(client, context, SubStatus.COMPLETED, "")


def _connect(port: int, interceptor: Any) -> RuntimeHttpClient:
    return RuntimeHttpClient.from_server_address(
        server_address=f"{_LOOPBACK}:{port}",
        insecure=True,
        root_certificates=None,
        interceptors=[interceptor],
        retry_invoker=make_simple_http_retry_invoker(),
    )


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_LOOPBACK, port)) == 0
