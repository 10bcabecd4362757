"""For tests that scripts/test-oldest also runs, with older releases of torch and its peers."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def has(package, release):
    return Version(version(package)).release >= Version(release).release


def needs(package, release):
    return pytest.mark.skipif(not has(package, release), reason=f"needs {package} {release}")


def before(package, release):
    return pytest.mark.skipif(has(package, release), reason=f"is for {package} before {release}")
