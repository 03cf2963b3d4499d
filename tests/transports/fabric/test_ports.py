"""The choice of a port and a GID, on made-up copies of sysfs. tests/rdma has a real one."""

from ipaddress import IPv6Address

import pytest

from nexus_transports.fabric._verbs import VerbsFabric, load_verbs, ports
from nexus_trio import ConfigError, TransportUnavailable


@pytest.fixture
def add(tmp_path, monkeypatch):
    def add(device, layer, gids, *, port=1, state="4: ACTIVE", rate=100, interface="none0"):
        files = {"state": state, "link_layer": layer, "rate": f"{rate} Gb/sec (4X EDR)"}
        files[f"../../device/net/{interface}/dev_port"] = port - 1
        for index, (gid, kind) in enumerate([*gids, ("::", None)]):
            files[f"gids/{index}"] = IPv6Address(gid).exploded
            if kind:
                files[f"gid_attrs/types/{index}"] = kind
        for name, text in files.items():
            (path := tmp_path / f"{device}/ports/{port}/{name}").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_text(f"{text}\n")

    monkeypatch.setattr(ports, "SYSFS", tmp_path)
    return add


def roce(address):
    """As a Mellanox card lists them."""
    gids = ["fe80::1", f"::ffff:{address}"]
    return [(gid, kind) for gid in gids for kind in ("IB/RoCE v1", "RoCE v2")]


def choose(own="192.0.2.99", devices=(), port=None, index=None):
    return VerbsFabric(ports.find_ports(list(devices), port, index)).choose(own)


def test_roce_takes_version_2_on_ipv4_and_the_links_own_address_before_the_fastest(add):
    add("mlx5_0", "Ethernet", roce("192.0.2.1"), state="1: DOWN", rate=400)
    add("mlx5_1", "Ethernet", roce("192.0.2.2"), rate=25)
    add("mlx5_2", "Ethernet", roce("192.0.2.3"))
    assert choose() == "mlx5_2 port 1, RoCE v2, GID 3 (192.0.2.3)"
    assert choose("192.0.2.2") == choose(devices=["mlx5_1"]) != choose()
    assert choose(devices=["mlx5_1"], index=0) == "mlx5_1 port 1, IB/RoCE v1, GID 0 (fe80::1)"


def test_infiniband_goes_first_and_follows_the_address_of_its_interface(add):
    add("mlx5_0", "Ethernet", roce("192.0.2.1"), rate=400)
    add("mlx5_1", "InfiniBand", [("fe80::7", None)], port=2, rate=200)
    add("mlx5_2", "InfiniBand", [("fe80::8", None)], interface="lo")
    assert choose("192.0.2.1") == choose(port=2) == "mlx5_1 port 2, InfiniBand, GID 0 (fe80::7)"
    assert choose("127.0.0.1").startswith("mlx5_2")


def test_each_port_that_is_passed_over_has_its_reason(add, monkeypatch):
    with pytest.raises(TransportUnavailable, match="no RDMA device"):
        choose()
    add("a", "InfiniBand", [("fe80::7", None)], state="2: INIT")
    add("b", "Ethernet", [("fe80::1", "IB/RoCE v1")])
    for options, text in [
        ({}, "a port 1 is INIT; b port 1 has no RoCE v2 GID"),
        ({"devices": ["c"]}, "there is no c, only a, b"),
        ({"port": 2}, "a has no port 2"),
        ({"index": 1}, "b port 1 has no GID 1"),
    ]:
        with pytest.raises(TransportUnavailable, match=text):
            choose(**options)
    monkeypatch.setenv("NEXUS_TRIO_FABRIC_GID_INDEX", "three")
    with pytest.raises(ConfigError, match="GID_INDEX"):
        load_verbs("")


def test_a_device_that_libibverbs_does_not_see_is_named(add, monkeypatch):
    add("made_up0", "Ethernet", roce("192.0.2.1"))
    monkeypatch.setattr("nexus_transports.fabric._verbs.fabric.check_room", lambda links: None)
    with pytest.raises(TransportUnavailable, match="libibverbs"):
        load_verbs("")
