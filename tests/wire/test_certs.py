"""The `bayesfed certs` commands."""

import shutil
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from typer.testing import CliRunner

from bayesfed.cli.certs import app
from bayesfed.errors import UserError
from bayesfed.transport.tls import authority
from bayesfed.transport.tls.files import TlsFiles
from tests.wire.rig import answer, ask, node_of


def certs(*arguments):
    result = CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def certificate(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def test_init_gives_each_party_its_own_folder_and_can_run_again(tmp_path):
    command = ["init", tmp_path, "--host", "fed.example", "--site", "a", "--site", "../b"]
    assert f"tls.key={tmp_path}/sites/a/site.key" in certs(*command)
    keys = list(tmp_path.rglob("*.key"))
    assert len(keys) == len({key.parent for key in keys}) == 4
    assert len(list(tmp_path.glob("sites/*/site.key"))) == 2
    assert {key.stat().st_mode & 0o777 for key in keys} == {0o600}
    before = contents(tmp_path)
    certs(*command)
    assert contents(tmp_path) == before

    certs("init", tmp_path, "--host", "10.1.2.3")
    changed = [path for path, data in contents(tmp_path).items() if before[path] != data]
    assert changed == [tmp_path / "server/server.crt"]
    names = certificate(changed[0]).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    assert {"fed.example", "10.1.2.3", "localhost"} <= {str(name.value) for name in names.value}


def test_a_certificate_near_its_end_is_renewed_with_the_same_key(tmp_path):
    certs("init", tmp_path, "--site", "a", "--days", 5)
    old = certificate(tmp_path / "sites/a/site.crt")
    certs("site", tmp_path, "a")
    new = certificate(tmp_path / "sites/a/site.crt")
    assert new.not_valid_after_utc > old.not_valid_after_utc
    assert new.public_key() == old.public_key()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_openssl_agrees(tmp_path):
    def verify(path, purpose):
        command = "openssl verify -x509_strict -CAfile ca/ca.crt -crl_check -CRLfile ca/revoked.crl"
        arguments = [*command.split(), "-purpose", purpose, path]
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True).returncode == 0

    certs("init", tmp_path, "--site", "a", "--site", "b")
    certs("revoke", tmp_path, "b")
    assert verify("server/server.crt", "sslserver")
    assert verify("sites/a/site.crt", "sslclient")
    assert not verify("sites/a/site.crt", "sslserver")
    assert not verify("sites/b/site.crt", "sslclient")


def test_a_signed_request_lets_a_site_in_without_its_key_leaving(rig, tmp_path):
    root, home = tmp_path / "certs", tmp_path / "home"
    certs("init", root)
    certs("request", "a", "--out", home)
    with pytest.raises(UserError, match="asks for the name 'a', not 'b'"):
        certs("sign", root, home / "site.csr", "--name", "b")
    certs("sign", root, home / "site.csr", "--name", "a")
    assert list((root / "sites").rglob("*.key")) == []
    with pytest.raises(UserError, match="keeps its own key"):
        certs("site", root, "a")
    shutil.copytree(root / "sites/a", home, dirs_exist_ok=True)

    server = TlsFiles(*(root / "server" / name for name in ("ca.crt", "server.crt", "server.key")))
    transport = rig.transport(tls=server)
    rig.site(
        transport.address, "a", tls=TlsFiles(home / "ca.crt", home / "site.crt", home / "site.key")
    )
    assert answer(transport, ask(transport, node_of(transport, "a"))).has_content()

    certs("revoke", root, "a")
    with pytest.raises(UserError, match="was revoked"):
        certs("sign", root, home / "site.csr", "--name", "a")


def test_a_request_gets_no_powers_that_it_asks_for_and_needs_a_strong_key(tmp_path):
    def sign(bits):
        request = (
            x509.CertificateSigningRequestBuilder()
            .subject_name(x509.Name.from_rfc4514_string("CN=a"))
            .add_extension(x509.BasicConstraints(True, None), critical=True)
            .sign(rsa.generate_private_key(65537, bits), hashes.SHA256())
        )
        (tmp_path / "a.csr").write_bytes(request.public_bytes(serialization.Encoding.PEM))
        certs("sign", tmp_path, tmp_path / "a.csr", "--name", "a")

    certs("init", tmp_path)
    with pytest.raises(UserError, match="at least 2048 bits"):
        sign(1024)
    sign(2048)
    extensions = certificate(tmp_path / "sites/a/site.crt").extensions
    assert not extensions.get_extension_for_class(x509.BasicConstraints).value.ca


def test_running_init_again_does_not_undo_a_revocation(tmp_path):
    certs("init", tmp_path, "--site", "a", "--days", 90)
    certs("revoke", tmp_path, "a")
    before = contents(tmp_path)
    assert "was revoked" in certs("init", tmp_path, "--site", "a")
    assert contents(tmp_path) == before

    shutil.rmtree(tmp_path / "sites/a")
    certs("site", tmp_path, "a")
    revoked = x509.load_pem_x509_crl((tmp_path / "server/revoked.crl").read_bytes())
    assert len(revoked) == 1
    assert revoked[0].serial_number != certificate(tmp_path / "sites/a/site.crt").serial_number


def test_mistakes_are_named_and_change_nothing(tmp_path):
    root = tmp_path / "certs"
    certs("init", root, "--site", "a")
    before = contents(tmp_path)
    for arguments, message in [
        (["site", tmp_path / "none", "a"], "holds no authority"),
        (["init", root, "--host", "a:9092"], "leave out any port"),
        (["init", root, "--host", "0.0.0.0"], "sites cannot dial"),
        (["init", root, "--site", "b", "--site", "é" * 33], "too long for a certificate"),
        (["init", root / "ca/ca.crt"], "cannot write"),
        (["revoke", root, "b"], "the sites are: 'a'"),
        (["sign", root, root / "ca/ca.crt", "--name", "b"], "not a PEM certificate request"),
    ]:
        with pytest.raises(UserError, match=message):
            certs(*arguments)
    assert contents(tmp_path) == before


def test_a_request_that_cannot_be_written_is_the_users_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot write .*site\.key"):
        authority.request("a", tmp_path / "file")
