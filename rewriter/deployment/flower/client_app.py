"""The ClientApp that makes a SuperNode a site."""

import dataclasses
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from typing import cast

from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp

from rewriter.deployment import site
from rewriter.deployment.flower.messages import from_records, to_records
from rewriter.deployment.protocol import Refusal
from rewriter.deployment.site_settings import Data, SiteSettings, read_settings

# The key of a SuperNode's own configuration that has the path of the settings. The server cannot set it.
SETTINGS_KEY = "rewriter-site"

# The settings under which the gate let this message through, if there is a gate.
admitted_under: ContextVar[SiteSettings | None] = ContextVar("admitted_under", default=None)


def client_app(data: Mapping[str, Data]) -> ClientApp:
    app = ClientApp()
    if not site.log.hasHandlers():
        site.log.addHandler(logging.StreamHandler())
        site.log.setLevel(logging.INFO)

    @app.query()
    def answer(message: Message, context: Context) -> Message:
        try:
            settings = admitted_under.get() or _without_gate(context)
        except (OSError, ValueError):
            site.log.exception("This site cannot use its settings.")
            return Message(to_records(site.refusal_of(Refusal.BAD_SETTINGS)), reply_to=message)
        store = cast(dict[str, bytes], dict(context.state.config_records.get("rewriter", {})))
        request = from_records(message.content) or {}
        reply = site.answer(request, dataclasses.replace(settings, data=settings.data or data), store)
        context.state["rewriter"] = ConfigRecord({**store})
        return Message(to_records(reply), reply_to=message)

    return app


def _without_gate(context: Context) -> SiteSettings:
    if SETTINGS_KEY not in context.node_config:
        return SiteSettings()
    settings = read_settings(str(context.node_config[SETTINGS_KEY]))
    if settings.bundles is not None:
        raise ValueError("the settings list bundles, but flower-supernode runs any; start it with `rewriter site`")
    return settings
