"""The built-in networks and image benchmarks, which both `settings` and `data` depend on."""

# The first three layers' channel counts and the first layer's stride: the published network and
# three cheaper variants.
DIGIT_NETWORKS = {
    "digit": ((64, 128, 128), 1),
    "narrow_digit": ((32, 32, 32), 1),
    "small_digit": ((32, 64, 64), 2),
    "tiny_digit": ((16, 32, 32), 2),
}
# Any other network name refers to a timm model.
BUILTIN_NETWORKS = (*DIGIT_NETWORKS, "svhn", "mian", "mlp", "time_series")

# For each family of sensor data: its network.
SENSOR_NETWORKS = {"gas": "mlp", "har": "time_series"}

# For each benchmark: its directory, the subdirectory of each domain, and its download URL.
IMAGE_BENCHMARKS = {
    "office31": (
        "office31",
        {name: name for name in ("amazon", "dslr", "webcam")},
        "https://faculty.cc.gatech.edu/~judy/domainadapt/",
    ),
    "officecaltech": (
        "office_caltech10",
        {name: name for name in ("amazon", "caltech", "dslr", "webcam")},
        "https://github.com/ChristophRaab/Office_Caltech_DA_Dataset",
    ),
    "officehome": (
        "OfficeHomeDataset_10072016",
        {"art": "Art", "clipart": "Clipart", "product": "Product", "real": "Real World"},
        "https://www.hemanthdv.org/officeHomeDataset.html",
    ),
    "visda17": (
        "visda17",
        {"synthetic": "train", "real": "validation"},
        "https://github.com/VisionLearningGroup/taskcv-2017-public",
    ),
}
