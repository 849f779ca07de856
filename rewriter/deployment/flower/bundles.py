"""An approved bundle's ClientApp, loaded into the site's own process."""

import contextlib
import sys
import tempfile
from pathlib import Path

from flwr.cli.install import install_from_fab
from flwr.clientapp import ClientApp
from flwr.common.config import get_project_config
from flwr.supercore.object_ref import load_app


class LoadedBundle:
    """One bundle at a time, since two may have modules of the same name."""

    def __init__(self) -> None:
        self._content, self._app = b"", ClientApp()
        self._unloading = contextlib.ExitStack()

    def client_app(self, content: bytes) -> ClientApp:
        if content != self._content:
            self._content = b""
            self._unloading.close()
            self._app, self._content = self._load(content), content
        return self._app

    def _load(self, content: bytes) -> ClientApp:
        # In its own home, Flower would reuse any bundle whose digest starts with the same 8 digits.
        home = Path(self._unloading.enter_context(tempfile.TemporaryDirectory()))
        self._unloading.callback(_forget, home)
        folder = install_from_fab(content, home, skip_prompt=True)
        app = load_app(
            get_project_config(folder)["tool"]["flwr"]["app"]["components"]["clientapp"], ImportError, folder
        )
        if not isinstance(app, ClientApp):
            raise TypeError(f"the bundle's clientapp is not a ClientApp, but {app!r}")
        return app


def _forget(home: Path) -> None:
    for name, module in list(sys.modules.items()):
        if Path(getattr(module, "__dict__", {}).get("__file__") or "").is_relative_to(home):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(home)]
