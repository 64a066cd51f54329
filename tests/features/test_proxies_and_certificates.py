"""We, pip and uv go through the same proxy, and trust the same servers."""

import ssl
import subprocess
from contextlib import closing

import pytest
import trustme

from standins.server import Server
from standins.wheels import PURE
from standins.world import TOOL, version, write


def test_a_proxy_is_used(world, clone):
    proxy = Server(world.index.files)
    try:
        clone.run("checkout", "--dry-run", env={"http_proxy": proxy.url.replace("//", "//me:secret@")})
    finally:
        proxy.close()
    assert (world.index.requests, world.cdn.requests) == ([], [])
    assert proxy.requests[0].target == f"{world.mirror}/cpu/torch/"
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"


def test_pips_no_proxy_env_holds_for_us_and_for_uv(world, clone):
    clone.run("checkout", env={"http_proxy": world.dead_url(), "ALL_PROXY": world.dead_url(), "PIP_NO_PROXY_ENV": "1"})
    assert clone.installed()["dep"] == "1.0"


@pytest.fixture
def tls(world):
    """A server's context, whose private authority is in `ca.pem`."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(world.root / "ca.pem")
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        world.env.pop(name, None)
    return context


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"])
def test_a_private_certificate_authority(world, clone, tls, variable):
    with closing(Server(world.index.files, tls)) as secure:
        trusting, mirror = {variable: str(world.root / "ca.pem")}, ("--mirror", f"{secure.url}/whl/nightly")
        assert "Name your CA bundle" in clone.refuses("list", *mirror)
        assert version(18) in clone.run("list", *mirror, env=trusting).stdout
        secure.fail("", status=302, headers={"Location": f"{world.mirror}/cpu/torch/"})
        assert "less secure" in clone.refuses("list", *mirror, env=trusting)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_installer_gets_pips_certificate(world, clone, tls, installer):
    with closing(Server(world.pypi.files, tls)) as secure:
        settings = {"PIP_INDEX_URL": f"{secure.url}/simple", "PIP_CERT": str(world.root / "ca.pem")}
        clone.run("checkout", "--installer", installer, env=settings)
    assert secure.asked("dep-1.0")


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_installer_gets_pips_proxy(world, clone, installer):
    with closing(Server(world.index.files | world.pypi.files)) as proxy:
        clone.run("checkout", "--installer", installer, env={"PIP_PROXY": proxy.url})
    assert proxy.asked("dep-1.0")
    assert world.pypi.requests == []


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_trusted_host_needs_no_certificate(world, clone, tls, installer):
    with closing(Server(world.index.files | world.pypi.files, tls)) as secure:
        host = secure.url.removeprefix("https://")
        settings = {"NIGHTLY_MIRROR": f"{secure.url}/whl/nightly", "PIP_INDEX_URL": f"{secure.url}/simple"}
        assert "CA bundle" in clone.refuses("list", env=settings | {"PIP_TRUSTED_HOST": "127.0.0.1:1"})
        clone.run("checkout", "--installer", installer, env=settings | {"PIP_TRUSTED_HOST": host})


def test_uv_gets_pips_certificate_beside_another_bundle(world, clone, tls):
    trustme.CA().cert_pem.write_to_path(world.root / "other.pem")
    with closing(Server(world.pypi.files, tls)) as secure:
        bundles = {"PIP_CERT": str(world.root / "ca.pem"), "SSL_CERT_FILE": str(world.root / "other.pem")}
        clone.run("checkout", env=bundles | {"PIP_INDEX_URL": f"{secure.url}/simple"})


def test_the_roots_of_certifi_count(world, clone, tls):
    write(world.root, {"lent/certifi.py": f"def where(): return {str(world.root / 'ca.pem')!r}"})
    with closing(Server(world.index.files, tls)) as secure:
        clone.run("list", "--mirror", f"{secure.url}/whl/nightly", env={"PYTHONPATH": str(world.root / "lent")})


@pytest.mark.posix
def test_python_3_13_takes_an_authority_that_pip_takes(world, clone, upstream, pythons):
    """It lacks the key usage that strict checking demands."""
    if max(pythons) < 13:
        pytest.skip("needs Python 3.13")
    write(world.root, {"ca.cnf": "[req]\ndistinguished_name = dn\n[dn]\n", "leaf.cnf": "subjectAltName = IP:127.0.0.1"})
    for command in (
        "req -config ca.cnf -x509 -newkey rsa:2048 -nodes -subj /CN=ca -keyout ca.key -out ca.pem"
        " -addext basicConstraints=CA:TRUE",
        "req -config ca.cnf -newkey rsa:2048 -nodes -subj /CN=leaf -keyout leaf.key -out leaf.csr",
        "x509 -req -in leaf.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile leaf.cnf -out leaf.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=world.root, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(world.root / "leaf.pem", world.root / "leaf.key")
    upstream.publish(19, tags=(PURE,))
    with closing(Server(world.index.files, context)) as secure:
        settings = {"NIGHTLY_MIRROR": f"{secure.url}/whl/nightly", "PIP_CERT": str(world.root / "ca.pem")}
        assert version(19) in clone.run("list", env=settings, launcher=(pythons[max(pythons)], TOOL)).stdout


def test_a_socks_proxy_is_named(world, clone):
    socks = {"all_proxy": world.cdn.url.replace("http:", "socks5h:")}
    assert "is a SOCKS proxy" in clone.refuses("list", env=socks)
    clone.run("list", env=socks | {"no_proxy": "127.0.0.1"})
