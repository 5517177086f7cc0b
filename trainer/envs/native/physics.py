"""The classic-control tasks from their equations, with Gymnasium's constants.

Each task advances one state in place, and returns its reward and whether it has terminated.
"""

import math

import numpy as np

from trainer.system.compiling import compiled

CARTPOLE, ACROBOT, PENDULUM, MOUNTAIN_CAR, MOUNTAIN_CAR_CONTINUOUS = range(5)


@compiled
def _clip(x: float, limit: float) -> float:
    return min(max(x, -limit), limit)


@compiled
def _wrap(angle: float) -> float:
    return (angle + math.pi) % (2 * math.pi) - math.pi


@compiled
def _cartpole(s: np.ndarray, action: float) -> tuple[float, bool]:
    """Barto, Sutton and Anderson (1983) without friction, by Euler's method."""
    gravity, pole, total, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
    x, speed, angle, spin = s[0], s[1], s[2], s[3]
    sin, cos = math.sin(angle), math.cos(angle)
    push = ((10.0 if action == 1 else -10.0) + pole * half_length * spin**2 * sin) / total
    spin_rate = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole * cos**2 / total))
    acceleration = push - pole * half_length * spin_rate * cos / total
    s[0], s[1] = x + dt * speed, speed + dt * acceleration
    s[2], s[3] = angle + dt * spin, spin + dt * spin_rate
    return 1.0, abs(s[0]) > 2.4 or abs(s[2]) > math.radians(12)


@compiled
def _acrobot_rates(a: float, b: float, da: float, db: float, torque: float) -> tuple[float, float]:
    """Sutton and Barto's angular accelerations, for unit masses, lengths and inertias."""
    sin, cos = math.sin(b), math.cos(b)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    lower = 4.9 * math.sin(a + b)
    upper = -0.5 * db * db * sin - db * da * sin + 14.7 * math.sin(a) + lower
    ddb = (torque + coupling / inertia * upper - 0.5 * da * da * sin - lower) / (
        1.25 - coupling * coupling / inertia
    )
    return -(coupling * ddb + upper) / inertia, ddb


@compiled
def _acrobot(s: np.ndarray, action: float) -> tuple[float, bool]:
    """One Runge-Kutta step of 0.2 s."""
    a, b, da, db, torque, dt = s[0], s[1], s[2], s[3], action - 1.0, 0.2
    va, vb, wa, wb = 0.0, 0.0, 0.0, 0.0  # the previous stage's slopes
    for reach, weight in ((0.0, 1.0), (0.5, 2.0), (0.5, 2.0), (1.0, 1.0)):
        h = reach * dt
        new_va, new_vb = da + h * wa, db + h * wb
        wa, wb = _acrobot_rates(a + h * va, b + h * vb, new_va, new_vb, torque)
        va, vb = new_va, new_vb
        share = weight * dt / 6
        s[0], s[1] = s[0] + share * va, s[1] + share * vb
        s[2], s[3] = s[2] + share * wa, s[3] + share * wb
    s[0], s[1] = _wrap(s[0]), _wrap(s[1])
    s[2], s[3] = _clip(s[2], 4 * math.pi), _clip(s[3], 9 * math.pi)
    is_up = -math.cos(s[0]) - math.cos(s[0] + s[1]) > 1
    return (0.0 if is_up else -1.0), is_up


@compiled
def _pendulum(s: np.ndarray, action: float) -> tuple[float, bool]:
    torque, dt = _clip(action, 2.0), 0.05
    cost = _wrap(s[0]) ** 2 + 0.1 * s[1] ** 2 + 0.001 * torque**2
    s[1] = _clip(s[1] + (15 * math.sin(s[0]) + 3 * torque) * dt, 8.0)
    s[0] += s[1] * dt
    return -cost, False


@compiled
def _drive(s: np.ndarray, force: float, goal: float) -> bool:
    s[1] = _clip(s[1] + force - 0.0025 * math.cos(3 * s[0]), 0.07)
    s[0] = min(max(s[0] + s[1], -1.2), 0.6)
    if s[0] == -1.2 and s[1] < 0:
        s[1] = 0.0
    return s[0] >= goal and s[1] >= 0


@compiled
def advance(task: int, s: np.ndarray, action: float) -> tuple[float, bool]:
    if task == CARTPOLE:
        return _cartpole(s, action)
    if task == ACROBOT:
        return _acrobot(s, action)
    if task == PENDULUM:
        return _pendulum(s, action)
    if task == MOUNTAIN_CAR:
        return -1.0, _drive(s, (action - 1) * 0.001, 0.5)
    arrived = _drive(s, _clip(action, 1.0) * 0.0015, 0.45)
    return 100.0 * arrived - 0.1 * action**2, arrived


@compiled
def observe(task: int, s: np.ndarray, obs: np.ndarray) -> None:
    """The leading angles as cosine and sine, then the rest as it is."""
    angles = 2 if task == ACROBOT else 1 if task == PENDULUM else 0
    for i in range(angles):
        obs[2 * i], obs[2 * i + 1] = math.cos(s[i]), math.sin(s[i])
    for i in range(angles, len(s)):
        obs[angles + i] = s[i]


@compiled
def step_all(
    task: int,
    limit: int,
    states: np.ndarray,
    actions: np.ndarray,
    obs: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    totals: np.ndarray,
) -> bool:
    """Returns whether any episode ended. `totals` is [env, 2]: reward and length so far."""
    any_ended = False
    for i in range(len(states)):
        reward[i], terminated[i] = advance(task, states[i], float(actions[i]))
        observe(task, states[i], obs[i])
        totals[i, 0] += reward[i]
        totals[i, 1] += 1
        truncated[i] = totals[i, 1] == limit and not terminated[i]
        any_ended |= terminated[i] or truncated[i]
    return any_ended
