"""Which of llama.cpp's builds a release has, by our table or by the files that its host lists."""

import re

from msgspec import structs

from .. import recipes
from ..recipe_schema import ArchiveBuild, ArchiveRelease
from ..versions import numbers
from .plan import Context

_WITH_TOOLKIT = re.compile(r"(.+-(?:cuda|rocm)-)([0-9]{1,3}(?:\.[0-9]{1,3}){0,2})(-\w+)")


def archive_release(context: Context) -> ArchiveRelease | None:
    """llama.cpp's release of the binding's engine commit, or None if none is known."""
    if context.version in context.discovered:
        return context.discovered[context.version]
    return recipes.archive_releases().releases.get(context.version)


def builds_of(release: ArchiveRelease, version: str) -> list[ArchiveBuild]:
    """Its builds in order of preference. `version` is the binding's."""
    builds = recipes.archives().builds
    if not release.hosted:
        return [build for build in builds if build.name in release.builds and build.covers(version)]
    described, ranked = [build for build in builds if build.covers(version)], []
    for file in release.hosted:
        named = re.fullmatch(rf"llama-{re.escape(release.tag)}-bin-(.+)\.(zip|tar\.gz)", file)
        model = _closest(named[1], described) if named else None
        if named and model:
            rank = (described.index(model), [-number for number in _toolkit(named[1])])
            ranked.append((rank, _as_hosted(model, named[1], named[2], release)))
    return [build for _, build in sorted(ranked, key=lambda pair: pair[0])]


def _toolkit(name: str) -> tuple[int, ...]:
    found = _WITH_TOOLKIT.fullmatch(name)
    return numbers(found[2]) if found else ()


def _closest(name: str, described: list[ArchiveBuild]) -> ArchiveBuild | None:
    """The build of this name, or else the one that differs only by the nearest earlier CUDA or ROCm."""
    family = _WITH_TOOLKIT.sub(r"\1\3", name)
    earlier = [
        build
        for build in described
        if _WITH_TOOLKIT.sub(r"\1\3", build.name) == family and _toolkit(build.name) <= _toolkit(name)
    ]
    return max(earlier, key=lambda build: _toolkit(build.name), default=None)


def _as_hosted(model: ArchiveBuild, name: str, extension: str, release: ArchiveRelease) -> ArchiveBuild:
    """The description, with what the file's name and the host's list say in place of the table's."""
    build = model
    if name != model.name:
        build = _with_other_toolkit(model, name)
    if not build.file_name.endswith(extension):
        build = structs.replace(build, extension=extension)
    runtime = release.hosted.get((build.cuda_runtime or "").format(tag=release.tag))
    if runtime is None:
        build = structs.replace(build, cuda_runtime=None)
    runtime_mb = runtime.size_mb if runtime else None
    return structs.replace(
        build,
        guessed=build != model,
        download_mb=release.hosted[build.file_name.format(tag=release.tag)].size_mb,
        cuda_runtime_mb=runtime_mb,
    )


def _with_other_toolkit(model: ArchiveBuild, name: str) -> ArchiveBuild:
    toolkit = _WITH_TOOLKIT.sub(r"\2", name)
    if not model.cuda:
        return structs.replace(model, name=name, oldest_rocm=toolkit)
    runtime = (model.cuda_runtime or "").replace(model.name, name)
    return structs.replace(model, name=name, cuda=toolkit, cuda_runtime=runtime)
