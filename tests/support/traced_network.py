"""Running a command in a network of its own, and listing the addresses that it uses there."""

import ipaddress
import re
import shutil
import subprocess

# The cable leads nowhere. It gives a program that looks for an outward address one to find.
_SET_UP = (
    "ip link set lo up && ip link add near type veth peer name far"
    " && ip address add 192.0.2.2/24 dev near && ip link set near up && ip link set far up"
    ' && ip route add default dev near && exec "$@"'
)
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", _SET_UP, "sh"]
_ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')
_LISTENER = re.compile(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?:\d+\]>")


def can_trace():
    tools = all(shutil.which(tool) for tool in ("unshare", "ip", "strace"))
    return tools and subprocess.run([*_ISOLATED, "true"], check=False).returncode == 0


def traced(log):
    """The words to put before a command."""
    calls = "--trace=connect,listen,sendto,sendmsg,sendmmsg"
    return [*_ISOLATED, "strace", "-fyy", "--seccomp-bpf", calls, "--output", str(log)]


def addresses(log):
    """Every address that was contacted or listened on."""
    text = log.read_text()
    found = {v4 or v6 for v4, v6 in _ADDRESS.findall(text)} | set(_LISTENER.findall(text))
    return {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in found}
