"""Downloads from servers that misbehave give the right digest or an error, and tell nobody the URL."""

import contextlib
import gzip
import hashlib
import io
import logging
import os
import random
import select
import shutil
import socket
import ssl
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import urllib3
from safetensors.numpy import save as to_bytes
from servers import Fault, Files, Unreliable, serving
from support import python, reference_digest, tar_of, weights

import rxhash
from rxhash import FormatError, Manifest, digest
from rxhash._base.text import label_of
from rxhash._io import connections
from rxhash._io.http import Url

A = weights(shape=(101, 99))
MODEL = to_bytes(A)
ADAPTER = to_bytes(weights("q.lora_A.weight", "q.lora_B.weight", shape=(64, 64)))
IDS = np.random.default_rng(0).integers(1, 50_000, 100_000).astype("<u2")
BREAK = Fault(cut=0.3)


@pytest.fixture(autouse=True)
def no_pauses_and_no_proxies(monkeypatch):
    monkeypatch.setattr(connections, "BACKOFF", 0)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def files_of(adapter):
    return rxhash.lora.inspect(adapter).to_dict()["files"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """For each way to read a URL: the file's name and bytes, the call, and its right result."""
    digest(A).save(manifest := tmp_path_factory.mktemp("http") / "m.json")
    (adapter := manifest.with_name("a.safetensors")).write_bytes(ADAPTER)
    np.save(npy := io.BytesIO(), IDS)
    ids, tree = sha256(IDS.astype("<i8")), reference_digest("tree", A)
    archive = tar_of({"model.safetensors": MODEL}, "w:gz")
    return {
        "hash": ("m.safetensors", MODEL, lambda url: digest(url).digest, tree),
        "archive": ("m.tar.gz", archive, lambda url: digest(url).digest, tree),
        "sum": ("m.bin", MODEL, rxhash.sha256_file, sha256(MODEL)),
        "sum of gz": ("m.tar.gz", archive, rxhash.sha256_file, sha256(archive)),
        "lora": ("a.safetensors", ADAPTER, files_of, files_of(adapter)),
        "manifest": ("m.json", manifest.read_bytes(), lambda url: Manifest.load(url).digest, tree),
        "raw ids": ("ids.bin", IDS.tobytes(), lambda url: rxhash.token_digest(url, dtype="uint16"), ids),
        "npy ids": ("ids.npy", npy.getvalue(), rxhash.token_digest, ids),
    }


def outcome(job, faults=(), **options):
    """The word "right", or the message of the error. Any other result fails the test."""
    name, content, read, expected = job
    with serving(Unreliable(content, faults, **options)) as server, warnings.catch_warnings(action="ignore"):
        try:
            found = read(f"{server.url}/{name}?signature=SECRET")
        except FormatError as error:
            return str(error)
    assert found == expected
    return "right"


@pytest.mark.parametrize(
    ("faults", "always"),
    [
        ([Fault("chunked", cut=0.3)] * 2, Fault("chunked")),
        ([Fault("chunked", cut=0.3), BREAK], None),
        ([Fault("chunked", cut=0.3), Fault("close", cut=0.3)], None),
        ([BREAK], Fault(most=777)),
        ([BREAK], Fault(hides_total=True)),
        ([Fault(status=503), Fault(status=429, headers={"Retry-After": "soon"})], None),
        ([], Fault(headers={"Content-Encoding": "aws-chunked"})),
    ],
)
def test_faults_that_can_be_mended(jobs, faults, always):
    for name, job in jobs.items():
        if "ids" not in name or not always or always.framing == "length":  # Ranges need a length up front.
            assert outcome(job, [] if "ids" in name and not always else faults, always=always) == "right", (
                name
            )


@pytest.mark.parametrize(
    ("faults", "always", "says"),
    [
        ([BREAK], Fault(surplus=5), "contradicts"),
        ([BREAK], Fault(surplus=-5), "contradicts"),
        ([BREAK], Fault("chunked", surplus=5), "contradicts"),
        ([BREAK], Fault("chunked", surplus=-5), "contradicts"),
        ([BREAK], Fault("close", surplus=5), "contradicts"),
        ([BREAK], Fault(gzips=True), "compressed"),
        ([BREAK], Fault(ignores_range=True), "byte ranges"),
        ([BREAK], Fault(early=5), "another range"),
        ([BREAK], Fault(replaces=True), "changed"),
        ([], Fault(headers={"Content-Encoding": "br"}), "compressed"),
        ([], Fault("close", headers={"Transfer-Encoding": "gzip"}), "compressed"),
        ([], Fault(status=503), "503"),
        ([], Fault(status=429, headers={"Retry-After": "301"}), "more than 300 s"),
    ],
)
def test_faults_that_are_errors(jobs, faults, always, says):
    for name, job in jobs.items():
        found = outcome(job, faults, always=always)
        # Ids are read by ranges from 0, so these faults may spare them, or end in another error.
        assert says in found or "ids" in name, name


def test_pieces_need_a_strong_validator_and_a_total(jobs):
    for etag in ("weak", None):
        assert outcome(jobs["sum"], etag=etag) == "right"
        assert "no ETag" in outcome(jobs["sum"], [BREAK, Fault(replaces=True)], etag=etag)
    dated = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    assert outcome(jobs["sum"], [Fault(cut=0.3, headers=dated), Fault(headers=dated)], etag=None) == "right"
    assert "how long" in outcome(jobs["sum"], [Fault("chunked", cut=0.3), Fault(most=9, hides_total=True)])


def test_a_body_with_no_length_is_read_only_if_it_shows_its_end(jobs):
    for name in ("hash", "archive", "lora"):
        assert outcome(jobs[name], always=Fault("close")) == "right"
        assert "truncated" in outcome(jobs[name], always=Fault("close", cut=0.99))
    for cut in (None, 0, 0.5):
        assert "how long" in outcome(jobs["sum"], always=Fault("close", cut=cut))


def test_a_whole_file_may_come_as_gzip(jobs):
    for name in ("hash", "archive", "sum", "sum of gz", "lora", "manifest"):
        assert outcome(jobs[name], always=Fault(gzips=True)) == "right"
        assert "truncated" in outcome(jobs[name], always=Fault("close", gzips=True, cut=0.9))
    labelled = {"Content-Encoding": "gzip"}
    for name in ("archive", "sum of gz"):
        assert outcome(jobs[name], [Fault(cut=0.3, headers=labelled), Fault(headers=labelled)]) == "right"
    stored_packed = ("m.bin", gzip.compress(MODEL), *jobs["sum"][2:])
    assert outcome(stored_packed, always=Fault(headers=labelled)) == "right"


def random_faults(rng):
    yield Fault(rng.choice(["length", "length", "chunked", "close"]), rng.choice([None, *[rng.random()] * 3]))
    while True:
        fault = Fault(rng.choice(["length", "length", "chunked", "close"]))
        fault.cut = rng.choice([None, None, rng.random(), 0, 0.99999])
        odd = [
            {"status": rng.choice([403, 429, 500, 503])},
            {"replaces": True},
            {"gzips": True},
            {"ignores_range": True},
            {"most": rng.randint(1, 30_000)},
            {"hides_total": True},
            {"early": rng.randint(1, 99)},
            # A false range that has no length and also breaks off would be the same as false bytes.
            {"surplus": rng.randint(-9, 9), "cut": None, "framing": rng.choice(["length", "chunked"])},
        ]
        for change in rng.sample(odd, rng.choice([0, 0, 1, 1, 2])):
            vars(fault).update(change)
        yield fault


def test_a_server_that_misbehaves_at_random(jobs):
    results = []
    for seed in range(600):
        rng = random.Random(seed)
        job = rng.choice(list(jobs.values()))
        etag, faults = rng.choice(["strong", "strong", "strong", "weak", None]), random_faults(rng)
        faults = [next(faults) for _ in range(12)]
        if not faults[0].cut or faults[0].cut < 0.1 or etag != "strong":
            # If no byte of the old file has arrived, the new file's digest would be right as well.
            faults = [fault for fault in faults if not fault.replaces]
        try:
            results.append(outcome(job, faults, etag=etag))
        except AssertionError as error:
            raise AssertionError(f"Seed {seed} gave a wrong result.") from error
    assert 150 < results.count("right") < 450
    assert not any("SECRET" in each for each in results)


def test_retry_after_is_waited_for(jobs):
    began = time.monotonic()
    assert outcome(jobs["hash"], [Fault(status=429, headers={"Retry-After": "1"})]) == "right"
    assert time.monotonic() - began >= 1


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that would have been made, with the real backoff."""
    monkeypatch.undo()
    made = []
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(connections.Attempts, "_pause", lambda self, seconds: made.append(seconds))
    return made


@pytest.mark.parametrize("before", [[], [BREAK]])
def test_an_outage_is_ridden_out(pauses, before):
    with serving(Unreliable(MODEL, before + [Fault(status=503)] * (7 - len(before)))) as server:
        assert digest(f"{server.url}/m") == digest(A)
    assert sum(pauses) > 20
    assert server.requests[-1]["Range"] == (f"bytes={int(0.3 * len(MODEL))}-" if before else None)


def test_a_wrong_address_fails_soon(pauses):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(FormatError):
            digest(f"http://127.0.0.1:{deaf.getsockname()[1]}/m")
    assert 0 < sum(pauses) < 2


def test_silence_breaks_a_download_off(monkeypatch):
    monkeypatch.setattr(connections, "TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(FormatError, match="Timeout"):
        digest(f"http://127.0.0.1:{silent.getsockname()[1]}/m")


def test_ranges_share_a_connection_until_it_is_closed(store):
    opened, seen = Url(store.put("m", MODEL)).opened(), set()
    assert opened.reader.read(len(MODEL)) == MODEL
    for offset in range(0, 9000, 1000):
        assert opened.file.read(offset, 99) == MODEL[offset : offset + 99]
        seen |= store.connected
    assert len(seen) == 1
    opened.close()
    deadline = time.monotonic() + 10
    while store.connected:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    with pytest.raises(rxhash.RxhashError, match="was closed"):
        opened.file.read(5, 5)


class Redirects(Files):
    """Redirects the paths in `moves`, and serves its files at the others."""

    def __init__(self, **moves):
        super().__init__()
        self.moves = moves

    def handle(self, request):
        if request.route[1:] not in self.moves:
            return super().handle(request)
        self.requests.append(request.headers)
        return request.reply(b"moved", 302, {"Location": self.moves[request.route[1:]]})


def test_secrets_stay_with_their_origin(store):
    with serving(Redirects(a="/b", b=store.put("m", MODEL))) as front:
        url = Url(f"{front.url}/a".replace("//", "//me:p%40ss@"), headers={"X-Key": "k"}, size=len(MODEL))
        assert [url.read(0, 9), url.read(9, 9)] == [MODEL[:9], MODEL[9:18]]
    sent = [(each["Authorization"], each["X-Key"]) for each in front.requests + store.requests]
    assert sent == [("Basic bWU6cEBzcw==", "k")] * 2 + [(None, None)] * 2


def test_redirects_that_are_not_followed(tmp_path):
    (tmp_path / "m").write_bytes(MODEL)
    with serving(Redirects(file=(tmp_path / "m").as_uri(), loop="/loop", bad="http://[SECRET")) as front:
        for path, says in (("file", "not HTTP"), ("loop", "more than 10 times"), ("bad", "not a valid URL")):
            with pytest.raises(FormatError, match=says):
                digest(f"{front.url}/{path}")


def test_no_url_reaches_a_log_or_a_chained_error(store, caplog):
    caplog.set_level(logging.DEBUG)
    store.cuts = [9]
    with serving(Redirects(m=store.put("m", MODEL))) as front, socket.socket() as deaf:
        assert digest(f"{front.url}/m?SECRET") == digest(A)
        deaf.bind(("127.0.0.1", 0))
        for base in (front.url, f"http://127.0.0.1:{deaf.getsockname()[1]}", "http://127.0.0.1:port"):
            with pytest.raises(FormatError) as caught:
                digest(f"{base}/gone?SECRET".replace("//", "//me:SECRET@"))
            assert "SECRET" not in str(caught.value)
            assert (caught.value.__context__, caught.value.__cause__) == (None, None)
        with urllib3.PoolManager() as theirs:
            theirs.request("GET", f"{front.url}/theirs")
    assert ("SECRET" in caplog.text, "/theirs" in caplog.text) == (False, True)


class Proxy:
    """Answers plain requests by itself, and tunnels the others to the one server that it knows."""

    def __init__(self, port=None):
        self.port, self.requests = port, []

    def handle(self, request):
        self.requests.append((request.command, request.headers["Proxy-Authorization"]))
        if request.command != "CONNECT":
            return request.reply(b"from the proxy")
        request.send_response(200)
        request.end_headers()
        request.close_connection = True
        with socket.create_connection(("127.0.0.1", self.port)) as far, contextlib.suppress(OSError):
            other = {far: request.connection, request.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
        return None


def test_proxies_come_from_the_environment(store, monkeypatch):
    url = store.put("m", MODEL)
    with serving(Proxy()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "me:p%40ss@"))
        assert rxhash.sha256_file(url) == sha256(b"from the proxy")
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "socks5://me:SECRET@"))
        with pytest.raises(FormatError, match="http_proxy is not an HTTP"):
            rxhash.sha256_file(url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert rxhash.sha256_file(url) == sha256(MODEL)
    assert proxy.requests == [("GET", "Basic bWU6cEBzcw==")]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_certificates_are_checked(tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with serving(Files(), tls) as store, serving(Proxy(int(store.url.rpartition(":")[2]))) as proxy:
        url = store.put("m", MODEL)
        with pytest.raises(FormatError, match="certificate verify failed"):
            digest(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert digest(url) == digest(A)
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:p%40ss@"))
        assert digest(url) == digest(A)
    assert proxy.requests == [("CONNECT", "Basic bWU6cEBzcw==")]
    assert not any(each["Proxy-Authorization"] for each in store.requests)


def test_local_files_do_not_import_urllib3(tmp_path):
    (tmp_path / "m.tar").write_bytes(tar_of({"m.safetensors": MODEL}))
    code = "import sys, rxhash._cli; rxhash.digest(sys.argv[1]); print('urllib3' in sys.modules)"
    assert python("-c", code, tmp_path / "m.tar").stdout == "False\n"


@pytest.mark.parametrize(
    ("address", "label"),
    [
        ("https://me:SECRET@host/m?a=it's SECRET", "https://host/m"),
        ("/work/https:/me:SECRET@host/m#SECRET", "/work/https:/host/m"),
        ("https:\\me:SECRET@host\\m?SECRET", "https:\\host\\m"),
        ("s3://me:SECRET/SECRET@bucket/m", "s3://bucket/m"),
        ("https://me:SECRET#SECRET@host/m", "https://..."),
        ("https://host?a=me@SECRET", "https://..."),
        ("cache::s3://me:SECRET@bucket/m", "cache::s3://bucket/m"),
        ("https://host:80/a@b", "https://host:80/a@b"),
        ("hf://org/model@v1/m", "hf://org/model@v1/m"),
        ("C:/runs/#1@2?", "C:/runs/#1@2?"),
    ],
)
def test_a_label_holds_no_secret(address, label):
    assert label_of(address) == label


@pytest.mark.parametrize("call", [digest, rxhash.token_digest, rxhash.Manifest.load, digest(A).save])
def test_the_error_for_a_url_that_went_through_path_holds_no_secret(call):
    with pytest.raises(FileNotFoundError) as caught:
        call(Path("https://me:SECRET@127.0.0.1/m.npy?sig=SECRET"))
    assert caught.value.filename == "https:/127.0.0.1/m.npy"
    assert "SECRET" not in str(caught.value)
    assert caught.value.__context__ is None
