"""A real JupyterLab in headless Chromium, with every request to the outside blocked."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import urllib.request

import nbformat
from processes import wait_until
from screen import Screen

NOTEBOOK = "jupyterapp.shell.currentWidget"


class Server:
    def __init__(self, folder, command=("jupyterlab",), python=sys.executable):
        self.folder, self.token, self._python = folder, secrets.token_hex(16), str(python)
        self.root = folder / "root"
        self.root.mkdir()
        self._write("settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings", {"fetchNews": "false"})
        self._write("settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings", {"windowingMode": "none"})
        unused = dict.fromkeys(["jupyter_lsp", "jupyter_server_terminals", "panel.io.jupyter_server_extension"], False)
        self._write("JUPYTER_CONFIG_DIR/jupyter_server_config.json", {"ServerApp": {"jpserver_extensions": unused}})
        names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
        environment = {name: str(folder / name) for name in [*names, "IPYTHONDIR", "GPUVIZ_DIR", "TMPDIR"]}
        (folder / "TMPDIR").mkdir()
        environment |= {"JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"), "JUPYTER_TOKEN": self.token}
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--LabApp.expose_app_in_browser=True"]
        options += ["--LabApp.extension_manager=readonly", "--JupyterNotebookApp.expose_app_in_browser=True"]
        self.is_notebook = command == ("notebook",)
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [self._python, "-m", *command, *options],
                cwd=self.root,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        def address():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            with contextlib.suppress(StopIteration, ValueError):
                return json.loads(next(self.folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")).read_text())["url"]

        self.url = wait_until(address, 90)
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait(60)

    def stop_kernels(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def call(path, method="GET"):
            request = urllib.request.Request(f"{self.url}api/{path}?token={self.token}", method=method)
            return opener.open(request, timeout=30).read()

        for session in json.loads(call("sessions")):
            call(f"sessions/{session['id']}", "DELETE")

    def _write(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(json.dumps(content))

    def add_notebook(self, cells, environment, python=None):
        name = f"n{secrets.token_hex(3)}"
        command = [str(python or self._python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel = {"display_name": "Python 3", "language": "python"}
        self._write(f"JUPYTER_DATA_DIR/kernels/{name}/kernel.json", {**kernel, "argv": command, "env": environment})
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {**kernel, "name": name}
        nbformat.write(notebook, self.root / f"{name}.ipynb")
        return f"{name}.ipynb"


class Notebook(Screen):
    SELECTOR = ".gpuviz-drawn"

    def __init__(self, browser, server, name, size=(1280, 900), proxy=None):
        self._server = server
        self.path = server.root / name
        url = f"{proxy.url}/" if proxy else server.url
        super().__init__(browser, url, size)
        page = self.page
        place = "notebooks" if server.is_notebook else f"lab/workspaces/{name.partition('.')[0]}/tree"
        page.goto(f"{url}{place}/{name}?token={server.token}")
        self.wait_for_kernel()
        page.evaluate("jupyterapp.shell.collapseLeft()")

    def wait_for_kernel(self):
        self.wait(f"window.jupyterapp && {NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'")

    def close(self):
        self.page.close()
        self._server.stop_kernels()

    def wait(self, expression):
        self.page.wait_for_function(expression, polling=100)

    def command(self, name, **arguments):
        self.page.evaluate("([name, a]) => jupyterapp.commands.execute(name, a).then(() => null)", [name, arguments])

    def start(self, *cells):
        """Queues those cells and returns while they run."""
        script = f"""(cells) => {{
            window.finished = false
            Promise.all(cells.map((index) => {{
                {NOTEBOOK}.content.activeCellIndex = index
                return jupyterapp.commands.execute("notebook:run-cell")
            }})).finally(() => window.finished = true)
        }}"""
        self.page.evaluate(script, cells)

    def run(self, *cells):
        self.start(*cells)
        self.wait("window.finished")

    @property
    def busy(self):
        return self.page.evaluate(f"!window.finished && {NOTEBOOK}.sessionContext.session.kernel.status === 'busy'")

    def outputs(self, cell):
        return self.page.evaluate(f"{NOTEBOOK}.model.toJSON().cells[{cell}].outputs")

    def stderr(self):
        return (
            "" if self.page.is_closed() else "\n".join(self.page.locator("[data-mime-type$=stderr]").all_inner_texts())
        )

    def printed(self, cell):
        return "".join("".join(output.get("text", output.get("evalue", ""))) for output in self.outputs(cell))
