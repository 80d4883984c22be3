"""Releases with the tags, file names and metadata of JamePeng's fork, on the loopback GitHub."""

import io
import zipfile
from dataclasses import dataclass

from .github_host import GitHub

REPOSITORY = "JamePeng/llama-cpp-python"
PLATFORMS = {"linux": "linux_x86_64", "win": "win_amd64", "macos": "macosx_11_0_arm64"}
PYTHONS = ("cp310", "cp311", "cp312", "cp313", "cp314")


def with_forks_metadata(wheel, owner="JamePeng"):
    """The wheel's bytes, with that owner's home page. As in the fork's, the version inside has no label."""
    content = io.BytesIO()
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(content, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".dist-info/METADATA"):
                data += f"Project-URL: Homepage, https://github.com/{owner}/llama-cpp-python\n".encode()
            new.writestr(name, data)
    return content.getvalue()


def file_name(tag, python):
    version, *build, system, _ = tag.removeprefix("v").split("-")
    label = "" if system == "macos" else f"+{'.'.join(build).lower()}"
    return f"llama_cpp_python-{version}{label}-{python}-{python}-{PLATFORMS[system]}.whl"


@dataclass(frozen=True)
class ForkHost:
    github: GitHub

    @property
    def variables(self):
        downloads = f"{self.github.web}/{REPOSITORY}/releases/download"
        return {"LLAMA_DOCTOR_GITHUB_API": self.github.api, "LLAMA_DOCTOR_ARCHIVE_MIRROR": downloads}

    @property
    def repository(self):
        return self.github.repository(REPOSITORY)

    def publish(self, *tags, content=b"never fetched", pythons=PYTHONS, **fields):
        """The tags are given from the oldest to the newest. With no `pythons`, they have no files yet."""
        for tag in tags:
            self.repository.publish(tag, {file_name(tag, python): content for python in pythons}, **fields)
