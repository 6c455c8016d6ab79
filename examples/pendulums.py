"""Fits a simulation to measurements, by differentiating the one kernel that runs it.

Each program swings a damped pendulum. The fit recovers gravity, which they share, and the damping
of each, from their angles alone.
"""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

N, T = tkl.sym.N, tkl.sym.T
DT = 0.01


@tk.gen.kernel(N)
def swing(
    start: tkl.InputBuffer[N, tkl.f32],
    damping: tkl.InputBuffer[N, tkl.f32],
    gravity: tkl.f32,
    steps: T,
    angles: tkl.OutputBuffer[N, T, tkl.f32],
):
    i = tkl.program_id(0)
    angle, speed = start[i], 0.0
    for t in range(steps):
        speed -= DT * (gravity * tkl.sin(angle) + damping[i] * speed)
        angle += DT * speed
        angles[i, t] = angle


def fit(start, measured, iterations=200):
    """Gradient descent with momentum, on the mean squared error."""
    backward, steps = tk.vjp(swing, wrt=["damping", "gravity"]), measured.shape[1]
    damping, gravity = np.zeros_like(start), 8.0
    damping_step = gravity_step = 0
    for _ in range(iterations):
        errors = (swing(start, damping, gravity, steps) - measured) / steps
        by_damping, by_gravity = backward(start, damping, gravity, steps, errors)
        damping_step = 0.8 * damping_step - 2 * by_damping
        gravity_step = 0.8 * gravity_step - 2 * by_gravity / len(start)
        damping, gravity = damping + damping_step, gravity + gravity_step
    return damping, gravity


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    start, damping = rng.uniform((0.5, 0.1), (1.2, 0.6), (32, 2)).astype(np.float32).T
    angle, speed, measured = start, 0, np.empty((32, 200), np.float32)
    for t in range(200):
        speed = speed - DT * (9.81 * np.sin(angle) + damping * speed)
        measured[:, t] = angle = angle + DT * speed
    found, gravity = fit(start, measured)
    print(f"gravity is {gravity:.3f}")
    np.testing.assert_allclose([*found, gravity], [*damping, 9.81], atol=1e-3)
    print("pendulums matches NumPy")
