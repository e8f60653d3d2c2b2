"""A Kalman filter for boxes, on all of a stream's tracks at once, in continuous time.

A box is four coordinates: its centre's x and y, and the logarithms of its width and height. Each has a
position and a velocity, and is independent of the others. A track's motion is therefore [5,4]: for each
coordinate the position, the velocity, and the three entries of their covariance.

Noise is in proportion to the box, so the same constants serve any resolution and distance. They are chosen
on generated scenes of people and vehicles.
"""

import numpy as np

from inferlane_schemas.arrays.tensors import Array

# Standard deviations. A detector's error is a share of the box's side.
_DETECTOR_ERROR = np.array([0.05, 0.05, 0.08, 0.08])
# Speeds are in box sizes a second, where a box's size is the root of its area.
_FIRST_SPEED = np.array([2.0, 2.0, 0.15, 0.15])
_SPEED_CHANGE_IN_1_S = np.array([0.5, 0.5, 0.08, 0.08])
# After a change of course, an object is expected to keep this share of its velocity, give or take the next.
_SPEED_KEPT = 0.5
_SUDDEN_SPEED_CHANGE = _FIRST_SPEED / 2


def start(boxes: Array) -> Array:
    """The motion of new tracks, whose speeds are unknown."""
    position = _coordinates(boxes)
    zeros = np.zeros_like(position)
    speed_variance = (_FIRST_SPEED * _speed_unit(position)) ** 2
    return np.stack([position, zeros, _detector_variance(position), zeros, speed_variance], axis=1)


def change_course(motion: Array) -> Array:
    """The motion of the same objects if they now stop, start or turn."""
    changed = motion.copy()
    changed[:, 1], changed[:, 3] = motion[:, 1] * _SPEED_KEPT, 0
    changed[:, 4] += (_SUDDEN_SPEED_CHANGE * _speed_unit(motion[:, 0])) ** 2
    return changed


def predict(motion: Array, dt: float) -> Array:
    position, velocity, variance, covariance, speed_variance = motion.swapaxes(0, 1)
    noise = (_SPEED_CHANGE_IN_1_S * _speed_unit(position)) ** 2
    moved = position + velocity * dt
    # A box that is lost for long must not grow or shrink until its size overflows.
    moved[:, 2:] = moved[:, 2:].clip(-15, 22)
    entries = [
        moved,
        velocity,
        variance + 2 * covariance * dt + speed_variance * dt**2 + noise * dt**3 / 3,
        covariance + speed_variance * dt + noise * dt**2 / 2,
        speed_variance + noise * dt,
    ]
    return np.stack(entries, axis=1)


def correct(motion: Array, boxes: Array) -> Array:
    """The motion after each track is seen at the box of the same row."""
    position, velocity, variance, covariance, speed_variance = motion.swapaxes(0, 1)
    error = _coordinates(boxes) - position
    total = variance + _detector_variance(position)
    gain, speed_gain = variance / total, covariance / total
    entries = [
        position + gain * error,
        velocity + speed_gain * error,
        variance * (1 - gain),
        covariance * (1 - gain),
        speed_variance - speed_gain * covariance,
    ]
    return np.stack(entries, axis=1)


def distances(motion: Array, boxes: Array) -> tuple[Array, Array]:
    """Squared Mahalanobis distances [tracks,boxes], and how vague each track's prediction is [tracks].

    Vagueness is the logarithm of the prediction's volume, over that of a detector's error alone.
    """
    position, detector = motion[:, 0], _detector_variance(motion[:, 0])
    total = motion[:, 2] + detector
    squares = (_coordinates(boxes) - position[:, None]) ** 2 / total[:, None]
    return squares.sum(axis=2), np.log(total / detector).sum(axis=1) / 2


def boxes_of(motion: Array) -> Array:
    centre, half = motion[:, 0, :2], np.exp(motion[:, 0, 2:]) / 2
    return np.hstack([centre - half, centre + half])


def _coordinates(boxes: Array) -> Array:
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, np.log(boxes[:, 2:] - boxes[:, :2])])


def _detector_variance(position: Array) -> Array:
    unit = np.ones_like(position)
    unit[:, :2] = np.exp(position[:, 2:])
    return np.asarray((_DETECTOR_ERROR * unit) ** 2)


def _speed_unit(position: Array) -> Array:
    unit = np.ones_like(position)
    unit[:, :2] = np.exp((position[:, 2:3] + position[:, 3:]) / 2)
    return unit
