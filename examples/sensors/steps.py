import numpy as np


def score(vibration, temperature, normal_celsius):
    """Shaking, times how much warmer than normal the machine runs. The windows are [100,3] and [10]."""
    shaking = np.sqrt(np.mean(vibration**2))
    return {"score": np.asarray(shaking * temperature.mean() / normal_celsius)}
