"""AMD's index: several lines of torch for each day, whose kernels come in a wheel for each card."""

import random

from standins.wheels import TAG, pack
from standins.world import day

CARDS = ("gfx942", "gfx1151")


class AmdIndex:
    def __init__(self, world, upstream):
        self.world, self.upstream = world, upstream
        self.url = f"{world.index.url}/amd"
        self.commits = {}
        self.add("rocm-sdk-device-gfx942", "10.1.0", {"_rocm_sdk_device/kernels.bin": ""})
        self.add("rocm-sdk-device-gfx1151", "10.1.0", {"_rocm_sdk_device/other.bin": ""})

    def add(self, name, version, files, requires=(), **options):
        wheel = pack(self.world.root / "wheels", name, version, files, requires, TAG, **options)
        self.world.index.files[f"/amd/{wheel.name}"] = wheel
        self.world.list_on(self.world.index, f"/amd/{name}/", f"../{wheel.name}")
        return wheel

    def add_split(self, name, version, files, requires=(), device_requires=()):
        """A wheel without kernels, and one with them for each card."""
        for card in CARDS:
            kernels = {f"{name}/.kpack/{card}:xnack+.kpack": version}
            needs = [f"{name}=={version}", *(text.format(card=card) for text in device_requires)]
            self.add(f"amd-{name}-device-{card}", version, kernels, needs)
        devices = [f"amd-{name}-device-{card}=={version}; extra == 'device-{card}'" for card in CARDS]
        return self.add(name, version, files, [*requires, *devices], extras=[f"device-{card}" for card in CARDS])

    def publish(self, number, line="2.15.0a0", branch="main", size=0, rocm="10.1.0", requires=()):
        """Commit a day's work on a branch, and publish its wheels. Returns their version."""
        self.upstream.git("switch", "--quiet", branch)
        changes = {"torch/feature.py": f"VALUE = '{branch} {number}'\n", "version.txt": f"{line}\n"}
        version = f"{line}+rocm{rocm}a{day(number):%Y%m%d}"
        self.commits[version] = self.upstream.commit(changes)
        self.upstream.git("switch", "--quiet", "main")
        files = {
            "torch/version.py": f"__version__ = '{version}'\ngit_version = '{self.commits[version]}'\n",
            "torch/lib/libtorch.so": f"{line} {number}",
            "torch/lib/libbig.so": random.Random(1).randbytes(size),
        }
        self.add_split("torch", version, files, requires, device_requires=["rocm-sdk-device-{card}==10.1.0"])
        return version
