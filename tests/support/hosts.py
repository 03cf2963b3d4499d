"""Hosts for tests: network namespaces, each with a veth cable to one switch.

Nothing joins the switch to the machine's own network. The namespaces have no names, and only open
descriptors keep them, so even a test run that is killed leaves none behind.

    def test_it(hosts):                         # The fixture is in conftest.py.
        a, b, c = hosts.add(3)
        ranks = hosts.start_world([a, a, b, c], main)
        hosts.partition([a], [b, c])
        hosts.repair()
        outputs = succeed(ranks)
"""

import functools
import json
import os
import shutil
import subprocess

from support import KEY
from support.processes import finish

PORT = 29400  # Every port of a new host is free.

_KINDS = {"net": "--net", "uts": "--uts", "mnt": "--mount"}
_ENV = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


class _Namespaces:
    """A network, a host name and mounts of their own. `under` goes before a command."""

    def __init__(self):
        command = ["unshare", *_KINDS.values(), "sh", "-c", "echo; read _"]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(command, text=True, **pipes) as maker:
            if not maker.stdout.readline():
                raise OSError(maker.stderr.read().strip())
            self._held = [os.open(f"/proc/{maker.pid}/ns/{kind}", os.O_RDONLY) for kind in _KINDS]
        paths = [f"/proc/{os.getpid()}/fd/{each}" for each in self._held]
        self.network = paths[0]
        self.under = ["nsenter", "--wd=.", *map("{}={}".format, _KINDS.values(), paths)]

    def run(self, *command, text=None):
        result = subprocess.run(
            [*self.under, *map(str, command)], input=text, capture_output=True, text=True, env=_ENV
        )
        if result.returncode:
            raise OSError(f"{command[0]}: {result.stderr.strip()}")
        return result.stdout

    def ip(self, *commands):
        self.run("ip", "-batch", "-", text="\n".join(commands) + "\n")

    def nft(self, rules):
        return self.run("nft", "-f", "-", text=rules)

    def close(self):
        while self._held:
            os.close(self._held.pop())


class Host(_Namespaces):
    """Its `address` and `address6` are on `eth0`, and from the ranges kept for documentation."""

    def __init__(self, number, processes):
        super().__init__()
        self.name = f"host{number}"
        self.address = f"192.0.2.{number + 1}"
        self.address6 = f"2001:db8::{number + 1}"
        self._processes = processes

    def resolve(self, names):
        """Let this host know these names and no others, each with an address or a list of them."""
        lines = [
            f"{address} {name}\n"
            for name, found in ({"localhost": "127.0.0.1"} | names).items()
            for address in ([found] if isinstance(found, str) else found)
        ]
        files = {
            "hosts": "".join(lines),
            "nsswitch.conf": "hosts: files\n",
            "host.conf": "multi on\n",
        }
        for file, content in files.items():
            (path := self._processes.folder / f"{self.name}.{file}").write_text(content)
            if os.path.exists(f"/etc/{file}"):
                self.run("mount", "--no-mtab", "--bind", path, f"/etc/{file}")

    def sent(self, interface):
        """How many bytes have left by it."""
        (link,) = json.loads(self.run("ip", "-json", "-statistics", "link", "show", interface))
        return link["stats64"]["tx"]["bytes"]

    def unplug(self, interface, rule="drop"):
        """By default it drops all that comes in by it, and tells nobody."""
        self.nft(
            "table inet cut { chain input { type filter hook input priority 0; "
            f'iifname "{interface}" {rule}; }}; }}\n'
        )

    def python(self, *arguments, env=None, **settings):
        """Start Python here. Each of `settings` is a field of `Config`, and sets its variable."""
        env = (env or {}) | {
            f"NEXUS_TRIO_{name.upper()}": str(value)
            for name, value in ({"key": KEY} | settings).items()
        }
        return self._processes.start(*arguments, env=env, under=self.under, stdin=subprocess.PIPE)

    def start(self, function, *args, **settings):
        """Run a function's source here, as `support.Processes` does."""
        return self.python(self._processes.script(function, *args), **settings)


class Hosts:
    """Every fault is silent: packets vanish in the switch, and no host is told."""

    def __init__(self, processes):
        self._processes = processes
        self._hosts = []
        self._cables = 0
        self._switch = _Namespaces()
        self._switch.ip("link add switch up type bridge mcast_snooping 0")
        self._switch.nft(
            """table bridge faults {
                chain cuts { type filter hook forward priority 0; }
                chain loss { type filter hook forward priority 1; }
            }"""
        )

    def add(self, count):
        return [self._plug_in() for _ in range(count)]

    def _plug_in(self):
        self._hosts.append(host := Host(len(self._hosts), self._processes))
        self._switch.ip(
            f"link add {host.name} type veth peer name eth0 netns {host.network}",
            f"link set {host.name} master switch up",
        )
        host.ip(
            "link set lo up",
            f"address add {host.address}/24 dev eth0",
            f"address add {host.address6}/64 dev eth0 nodad",
            "link set eth0 up",
        )
        host.run("hostname", host.name)
        host.resolve({})
        return host

    def join(self, one, other, rate):
        """Add a direct cable, on which `tc` lets each end send `rate` Mbit/s. Return the name of
        its interface at both ends. The subnet of `ethN` is 198.18.N.0/24."""
        self._cables += 1
        name = f"eth{self._cables}"
        one.ip(f"link add {name} type veth peer name {name} netns {other.network}")
        for number, host in enumerate([one, other], 1):
            address = f"198.18.{self._cables}.{number}/24"
            host.ip(f"address add {address} dev {name}", f"link set {name} up")
            bucket = ["rate", f"{rate}mbit", "burst", "256kb", "latency", "20ms"]
            host.run("tc", "qdisc", "add", "dev", name, "root", "tbf", *bucket)
        return name

    def set_mtu(self, mtu):
        """On every cable. It is 1500 at first."""
        self._switch.ip(*(f"link set {host.name} mtu {mtu}" for host in self._hosts))
        for host in self._hosts:
            host.ip(f"link set eth0 mtu {mtu}")

    def start_world(self, places, function, *args, **settings):
        """Start rank i on `places[i]`. They meet at `PORT` of the first."""
        settings = {"rendezvous": f"{places[0].address}:{PORT}", "size": len(places)} | settings
        script = self._processes.script(function, *args)
        return [host.python(script, rank=rank, **settings) for rank, host in enumerate(places)]

    def partition(self, some, others):
        """Drop all that passes between two groups of hosts, until `repair`."""
        ours, theirs = (", ".join(f'"{host.name}"' for host in side) for side in (some, others))
        self._switch.nft(
            f"add rule bridge faults cuts iifname {{ {ours} }} oifname {{ {theirs} }} drop\n"
            f"add rule bridge faults cuts iifname {{ {theirs} }} oifname {{ {ours} }} drop\n"
        )

    def cut(self, host):
        """Cut a host's cable, until `repair`."""
        self.partition([host], [other for other in self._hosts if other is not host])

    def lose(self, percent):
        """Drop that share of all IP packets, until `repair`."""
        for host in self._hosts:  # Or else TCP would pass 64 KiB through the switch as one packet.
            host.ip("link set eth0 gso_max_segs 1")
        self._switch.nft(
            "add rule bridge faults loss meta l4proto { tcp, udp } "
            f"numgen random mod 100 < {percent} counter drop\n"
        )

    def lost(self):
        """How many packets `lose` has dropped."""
        listing = json.loads(self._switch.run("nft", "-j", "list chain bridge faults loss"))
        steps = [
            step for each in listing["nftables"] if "rule" in each for step in each["rule"]["expr"]
        ]
        return sum(step["counter"]["packets"] for step in steps if "counter" in step)

    def repair(self):
        self._switch.nft("flush table bridge faults\n")
        for host in self._hosts:  # So that none waits for its next round of ARP.
            host.ip("neighbour flush dev eth0")

    def close(self):
        for each in [*self._hosts, self._switch]:
            each.close()


@functools.cache
def why_unavailable():
    """Why this machine cannot make hosts, or None if it can."""
    for tool in ("unshare", "nsenter", "ip", "nft"):
        if shutil.which(tool, path=_ENV["PATH"]) is None:
            return f"`{tool}` is missing: install util-linux, iproute2 and nftables"
    try:
        Hosts(None).close()
    except OSError as error:
        return f"network namespaces are not allowed here, and need root ({error})"
    return None


def succeed(ranks):
    """Wait for processes that must all end well. Return what each has printed."""
    results = [finish(each) for each in ranks]
    assert not any(each.returncode for each in results), "\n".join(r.stderr for r in results)
    return [each.stdout.strip() for each in results]
