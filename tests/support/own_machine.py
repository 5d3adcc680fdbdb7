"""A network, a hosts file and a process tree of a test's own, where any port and name is free."""

import os
import shlex
import subprocess
from contextlib import contextmanager

from http_servers import WITH_SCRIPTS
from servers import descendants, wait_until

_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def can_isolate():
    return subprocess.run([*_UNSHARE, "ip", "link"], capture_output=True).returncode == 0


class Machine:
    """Its only network is loopback. All that runs in it ends with it."""

    def __init__(self, home, pid):
        self.home, self._enter = (
            home,
            ["nsenter", "--target", str(pid), "--net", "--mount", "--pid"],
        )
        own = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("AWS_", "RAY_"))
        }
        self._env = own | WITH_SCRIPTS | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}

    def start(self, command, env=None):
        with (self.home / "log").open("a") as log:
            return self._open(command, env, stdout=log, stderr=log)

    def run(self, command, env=None):
        process = self._open(command, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, errors = process.communicate(timeout=300)
        assert process.returncode == 0, f"{out[-3000:]}\n{errors[-3000:]}"
        return out

    def succeeds(self, command, env=None):
        return not self._open(command, env, stdout=subprocess.DEVNULL).wait()

    def wait_for(self, url):
        wait_until(
            lambda: self.succeeds(f"curl --silent --fail {url}"), every_s=0.5, patience_s=150
        )

    def _open(self, command, env, **streams):
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        entered = [*self._enter, "env", "--chdir", self.home, *words]
        return subprocess.Popen(entered, env=self._env | (env or {}), text=True, **streams)


@contextmanager
def own_machine(home, names):
    """`names` all mean loopback there."""
    (home / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename} {' '.join(names)}\n")
    # Without this file, Ray's head asks the cloud's metadata address who hosts it.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    script = 'ip link set lo up && mount --bind "$0" /etc/hosts && echo up && cat'
    command = [*_UNSHARE, "sh", "-c", script, home / "hosts"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield Machine(home, descendants(holder.pid)[0])
