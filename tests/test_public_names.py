"""Every public name is one that we keep, so a change to these lists is a decision."""

import ast
import importlib
import inspect

import pytest

import nexus_trio
from support import finish

PUBLIC = {
    "nexus_trio": """
        AuthError CollectiveAborted CollectiveMismatch CollectiveTimeout Communicator Config
        ConfigError Evicted Member NexusError PeerFailed QuorumLost RemoteError Traits
        TransportUnavailable call launch open_blocking_world open_remote_nursery open_world
        run_local serve
    """,
    "nexus_trio.lowlevel": """
        Array Call Framer Link MAX_HEAD MAX_PAYLOAD PeerStats Transport as_array close_on_fork
        describe_array join_address read_elements split_address write_elements
        Network decode_value dtype_name encode_value is_tensor named_dtype to_tensor
        LaneLink LaneStream Epoch Loss Node Observer open_node check_value expect_answers printable
        is_simulated ungrouped
        DeviceLink GpuArray empty_on_gpu footprint note_producers stage_value
    """,
    "nexus_trio.testing": "Crashed Simulation TransportTests open_simulation",
    "nexus_collectives": """
        Compressor Handle Quantize8 RandomK TopK all_gather all_gather_values all_reduce
        all_reduce_compressed all_reduce_many all_to_all barrier broadcast broadcast_value
        exclusive_scan gather reduce reduce_scatter scan scatter split start
    """,
    "nexus_elastic": "Change ElasticWorld open_elastic_world rebuild_excluding",
    "nexus_elastic.training": """
        Async Batch CachedDataset Cadence DiLoCo EpochPlan SlowMo StepOutcome Sync TrainedState
        Worker open_worker train
    """,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    module = importlib.import_module(name)
    assert all(hasattr(module, each) for each in module.__all__)  # Some load on first use.
    visible = {each for each in vars(module) if not each.startswith("_")} - {
        "lowlevel",
        "testing",
        "training",
    }
    assert set(module.__all__) == visible == set(PUBLIC[name].split())


def test_every_error_is_a_nexus_error():
    classes = [
        each for each in dict(inspect.getmembers(nexus_trio)).values() if isinstance(each, type)
    ]
    errors = [each for each in classes if issubclass(each, Exception)]
    assert len(errors) == 11
    assert all(issubclass(each, nexus_trio.NexusError) for each in errors)
    assert {each.__module__ for each in errors} == {"nexus_trio"}


def test_type_checkers_see_the_names_that_load_on_first_use():
    tree = ast.parse(inspect.getsource(nexus_trio))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    seen = {
        each.name: getattr(importlib.import_module(f"nexus_trio.{node.module}"), each.name)
        for node in imports
        for each in node.names
    }
    assert seen == {name: getattr(nexus_trio, name) for name in nexus_trio.__all__}
    assert not hasattr(nexus_trio, "ProtocolError")


def test_any_name_may_be_the_first_to_load(processes):
    def main():
        import importlib
        import sys

        for name in importlib.import_module("nexus_trio").__all__:
            for module in [each for each in sys.modules if each.startswith("nexus_")]:
                del sys.modules[module]
            package = importlib.import_module("nexus_trio")
            assert name in dir(package) and name not in vars(package)
            assert getattr(package, name).__name__ == name

    result = finish(processes.start(processes.script(main)))
    assert result.returncode == 0, result.stderr
