"""The servers of compose.yaml on this machine's loopback, without Docker: python -m registry.team.loopback FOLDER

It needs PostgreSQL 15 or later and SeaweedFS's `weed` on PATH. Data, logs and passwords stay in FOLDER.
"""

import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
HOST = "127.0.0.1"
SECRETS = ("POSTGRES_PASSWORD", "OPTUNA_PASSWORD", "S3_SECRET", "ADMIN_PASSWORD", "SESSION_KEY")
WEED_PORTS = tuple(f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc"))
SECONDS_TO_START = 180
# PostgreSQL refuses to run as root.
DATABASE_USER = "nobody" if os.geteuid() == 0 else None


class Team:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.settings = _kept_settings(self.folder)

    @property
    def client_variables(self) -> dict[str, str]:
        return {
            "MLFLOW_TRACKING_URI": f"http://{HOST}:{self.settings['mlflow']}",
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": self.settings["ADMIN_PASSWORD"],
            "HISTOFLOW_SEARCH_URI": f"postgresql://optuna@{HOST}:{self.settings['postgres']}/optuna",
            "PGPASSWORD": self.settings["OPTUNA_PASSWORD"],
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.database(), self.artifacts(), self.mlflow():
            yield

    @contextmanager
    def database(self) -> Iterator[None]:
        data, ready = self.folder / "postgres/data", [_program("pg_isready"), "-q"]
        if not data.exists():
            self._create_database(data)
        command = [_program("postgres"), "-D", data, "-h", HOST, "-p", self.settings["postgres"], "-k", ""]
        settings = self._database_variables

        def is_up() -> bool:
            return subprocess.run(ready, env=os.environ | settings, check=False).returncode == 0

        with self._server("postgres", command, {}, is_up, signal.SIGINT, DATABASE_USER):
            yield

    @contextmanager
    def artifacts(self) -> Iterator[None]:
        (data := self.folder / "artifacts").mkdir(mode=0o700, exist_ok=True)
        options = [f"-{name}={self.settings[name]}" for name in WEED_PORTS]
        options += ["-s3.port.iceberg=0", "-volume.max=0", "-master.volumeSizeLimitMB=1024", "-volume.preStopSeconds=0"]
        command = [
            _program("weed"),
            "server",
            "-s3",
            f"-dir={data}",
            f"-ip={HOST}",
            "-master.telemetry=false",
            *options,
        ]
        with self._server("weed", command, self._s3_variables, lambda: _listens(self.settings["s3.port"])):
            yield

    @contextmanager
    def mlflow(self) -> Iterator[None]:
        port = self.settings["mlflow"]
        command = [sys.executable, HERE / "run_mlflow.py", "--host", HOST, "--port", port, "--workers", "1"]
        settings = self._database_variables | self._s3_variables
        settings["MLFLOW_AUTH_ADMIN_PASSWORD"] = self.settings["ADMIN_PASSWORD"]
        settings["MLFLOW_FLASK_SERVER_SECRET_KEY"] = self.settings["SESSION_KEY"]
        with self._server("mlflow", command, settings, lambda: _listens(port)):
            yield

    @property
    def _database_variables(self) -> dict[str, str]:
        password = self.settings["POSTGRES_PASSWORD"]
        return {"PGHOST": HOST, "PGPORT": self.settings["postgres"], "PGUSER": "postgres", "PGPASSWORD": password}

    @property
    def _s3_variables(self) -> dict[str, str]:
        return {
            "AWS_ACCESS_KEY_ID": "mlflow",
            "AWS_SECRET_ACCESS_KEY": self.settings["S3_SECRET"],
            "AWS_ENDPOINT_URL": f"http://{HOST}:{self.settings['s3.port']}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _create_database(self, data: Path) -> None:
        """Under another name until it is whole."""
        home, draft = data.parent, data.with_name("draft")
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(mode=0o700)
        (password := home / "password").write_text(self.settings["POSTGRES_PASSWORD"])
        if DATABASE_USER:
            shutil.chown(home, DATABASE_USER)
            shutil.chown(password, DATABASE_USER)
        quietly: dict[str, Any] = {"check": True, "stdout": subprocess.DEVNULL, "user": DATABASE_USER, "cwd": home}
        quietly["env"] = os.environ | self._database_variables | {"OPTUNA_PASSWORD": self.settings["OPTUNA_PASSWORD"]}
        options = ["-U", "postgres", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", f"--pwfile={password}"]
        subprocess.run([_program("initdb"), *options, draft], **quietly)
        password.unlink()
        subprocess.run([_program("pg_ctl"), "start", "-D", draft, "-o", f"-h {HOST} -k ''"], **quietly)
        try:
            script = (HERE / "databases.sql").read_bytes()
            subprocess.run([_program("psql"), "-X", "-v", "ON_ERROR_STOP=1"], input=script, **quietly)
        finally:
            subprocess.run([_program("pg_ctl"), "stop", "-D", draft], **quietly)
        draft.rename(data)

    @contextmanager
    def _server(
        self,
        name: str,
        command: list[Any],
        settings: dict[str, str],
        is_up: Callable[[], bool],
        stop: int = signal.SIGTERM,
        user: str | None = None,
    ) -> Iterator[None]:
        log = self.folder / f"{name}.log"
        log.touch(0o600)
        # The caller's own store and cloud account must not reach these servers.
        own = {key: value for key, value in os.environ.items() if not key.startswith(("MLFLOW_", "AWS_", "PG"))}
        with log.open("ab") as output:
            process = subprocess.Popen(
                command, env=own | settings, cwd=self.folder, stdout=output, stderr=output, user=user, process_group=0
            )
        try:
            deadline = time.monotonic() + SECONDS_TO_START
            while not is_up():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"{name} did not start; see {log}")
                time.sleep(0.2)
            yield
        finally:
            process.send_signal(stop)
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _kept_settings(folder: Path) -> dict[str, str]:
    """Random passwords and free ports, chosen at the first start."""
    file = folder / "settings.json"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            listeners = {
                name: held.enter_context(socket.create_server((HOST, 0)))
                for name in ("mlflow", "postgres", *WEED_PORTS)
            }
            ports = {name: str(listener.getsockname()[1]) for name, listener in listeners.items()}
        _write_privately(file, json.dumps(ports | {name: secrets.token_hex(16) for name in SECRETS}, indent=2))
    return json.loads(file.read_bytes())


def _write_privately(file: Path, text: str) -> None:
    file.touch(0o600)
    file.write_text(text)


def _program(name: str) -> str:
    """Debian keeps PostgreSQL's server programs off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda folder: -float(folder.parent.name))
    if found := shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *map(str, debian)])):
        return found
    raise OSError(f"{name} is not on PATH; docs/team.md says how to install it")


def _listens(port: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, int(port))) == 0


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    team = Team(Path(folder))
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in team.client_variables.items()]
    _write_privately(variables := team.folder / "client.env", "".join(lines))
    with suppress(KeyboardInterrupt), team.running():
        print(f"MLflow is at {team.client_variables['MLFLOW_TRACKING_URI']}. To use it: source {variables}", flush=True)
        signal.pause()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2] or [".team"])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
