"""What RecordCallback adds to Stable-Baselines3's PPO and DQN on CartPole, with their defaults.

A recorded and a plain model with one seed take turns of a few hundred steps, so that both do the
same work and meet the same slow spells. Timing starts once the graphs are captured, and includes
every later checkpoint and the final commit. CPU time charges the writer thread to the recording.
"""

import argparse
import sys
import tempfile
import threading
import time

import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.measure import machine, verdict
from postgame.recorder.sb3 import RecordCallback

TURN = 128
WARM_UP = 4096


def clocks():
    return np.array([time.perf_counter(), time.thread_time()])


class Turns(BaseCallback):
    """Trains one model in its own thread, one turn at a time, on its own global generators."""

    def __init__(self, algorithm, n_steps, callbacks):
        super().__init__()
        self.agent = algorithm("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
        self.seconds, self.done = np.zeros(2), False
        self._generators = np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._train, args=(n_steps, callbacks), daemon=True).start()

    def take_turn(self):
        np.random.set_state(self._generators[0])  # noqa: NPY002
        torch.set_rng_state(self._generators[1])
        self._go.release()
        self._paused.acquire()
        self._generators = np.random.get_state(), torch.get_rng_state()  # noqa: NPY002

    def _train(self, n_steps, callbacks):
        self._wait()
        try:
            self.agent.learn(n_steps, callback=[self, *callbacks])
        finally:
            self.done = True
            self._pause()

    def _wait(self):
        self._go.acquire()
        self._start = clocks()

    def _pause(self):
        self.seconds += clocks() - self._start
        self._paused.release()

    def _on_step(self):
        if self.n_calls % TURN == 0:
            self._pause()
            self._wait()
        return True


def measure(algorithm, n_steps, folder):
    """The plain and the recorded training's seconds, each as (wall, CPU)."""
    record = RecordCallback(f"{folder}/{{algorithm}}.zarr")
    plain, recorded = (Turns(algorithm, WARM_UP + n_steps, extra) for extra in ([], [record]))
    for _ in range(WARM_UP // TURN):
        plain.take_turn()
        recorded.take_turn()
    plain.seconds[:] = recorded.seconds[:] = 0
    others = time.thread_time() - time.process_time()
    while not (plain.done or recorded.done):
        plain.take_turn()
        recorded.take_turn()
    others += time.process_time() - time.thread_time()
    pairs = zip(plain.agent.policy.parameters(), recorded.agent.policy.parameters(), strict=True)
    assert all(torch.equal(a, b) for a, b in pairs), "recording changed the weights"
    return plain.seconds, np.array([recorded.seconds[0], others - plain.seconds[1]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=98_304)
    parser.add_argument("--only", choices=["PPO", "DQN"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{options.steps:,} steps; {machine()}")
    met = True
    for algorithm in (a for a in (PPO, DQN) if options.only in (None, a.__name__)):
        with tempfile.TemporaryDirectory() as folder:
            plain, recorded = measure(algorithm, options.steps, folder)
        wall, cpu = recorded / plain - 1
        step = 1e6 * plain[1] / options.steps
        figure = f"{wall:+.1%} wall time, {cpu:+.1%} CPU time, on {step:.0f} µs a step"
        met &= verdict(algorithm.__name__, figure, "at most 2%", max(wall, cpu) <= 0.02)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
