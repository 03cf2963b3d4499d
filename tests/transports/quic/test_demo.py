"""`NEXUS_TRIO_TRANSPORTS=quic make demo`, for one epoch of its 30."""

import numpy as np

from support import ROOT


def test_the_demo_loses_a_rank_and_no_sample_on_quic_alone(processes, quic_library):
    from sklearn.datasets import load_digits  # Not at the top, where every worker would import it.

    async def main(folder):
        import sys
        import types

        # To import scikit-learn on each rank would take longer than the training.
        with np.load("digits.npz") as saved:
            data = saved["images"], saved["labels"]
        sys.modules["sklearn.datasets"] = types.SimpleNamespace(load_digits=lambda **_: data)
        sys.path.insert(0, folder)
        import digits

        digits.EPOCHS = 1
        await digits.main(kill=True, save=None)

    images, labels = load_digits(return_X_y=True)
    np.savez(processes.folder / "digits.npz", images=images, labels=labels)
    env = {"NEXUS_TRIO_TRANSPORTS": "quic"}
    job = processes.check(4, main, str(ROOT / "examples"), options=["--min", "3"], env=env)
    assert "SIGKILL" in job.stderr
    assert job.stdout.count("each of 1,440 samples counted exactly 1 time;") == 3
