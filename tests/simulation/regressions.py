"""Every seed that has ever failed, whether the fault was the connector's or the simulator's."""

# Draws that were added later leave these alone, so that they stay the runs that failed.
FIRST_DRAWS_ONLY = [
    14, 19, 30, 81, 129, 139, 195, 220, 247, 340, 378, 410, 656, 889, 937, 1177, 1330, 1716,
    1740, 1747, 1857, 1972, 2253, 2576, 2628, 2680, 3863, 5236, 5612, 6249, 6471, 9513, 12264,
    14911, 14969, 16153, 16276, 17238, 18359, 18836,
]  # fmt: skip
REGRESSIONS = [
    *FIRST_DRAWS_ONLY,
    166,
    460,
    1836,
    2400,
    2708,
    3018,
    3319,
    7825,
    11037,
    14510,
    17088,
    19300,
]
