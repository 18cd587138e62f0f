"""Remote sources: a real S3 server on loopback, the hub, and a stand-in for a hub that misbehaves."""

import io
from urllib.parse import unquote

import fsspec
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import parse_hf_uri
from safetensors.numpy import save as to_bytes
from servers import FakeHub, running_s3, serving
from support import EXPECTED, SCHEMES, VECTORS, cli, kinds, python, save, save_sharded, weights

import rxhash
from rxhash import FormatError, RxhashError, diff, digest
from rxhash._io import connections, inputs
from rxhash._io.opening import locate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
A = weights(*"abcdef", shape=(301, 499))


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(inputs, "RANGE", 200_003)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as system:
        yield system


@pytest.fixture
def upload(s3, tmp_path):
    def upload(folder):
        s3.put(f"{folder}/", f"models/{tmp_path.name}/{folder.name}/", recursive=True)
        return f"s3://models/{tmp_path.name}/{folder.name}"

    return upload


def test_a_sharded_checkpoint_on_s3(upload, tmp_path):
    folder = save_sharded(tmp_path / "m", A, 5)
    save(folder / "consolidated.safetensors", weights())
    url = upload(folder)
    for options in (
        *({"scheme": scheme} for scheme in SCHEMES),
        {"include": "a", "cast": "bf16"},
        {"split": {"f": (1, [("x", 9), ("y", 490)])}},
    ):
        assert digest(url, **options) == digest(folder, **options)
    assert digest(f"{url}/model.safetensors.index.json") == digest(A)
    result = diff(url, A | {"b": A["b"][::-1], "c": A["c"] + 1}, values=True)
    assert kinds(result) == {"b": "reordered", "c": "changed"}


def test_faults_on_s3(s3, upload, tmp_path):
    url = upload(save_sharded(tmp_path / "m", A))
    second = f"{url}/model-00002-of-00002.safetensors"
    content, pending = s3.cat(second), [True]
    with pytest.raises(RxhashError, match="changed"):
        digest(second, progress=lambda *_: pending and pending.pop() and s3.pipe(second, content[:-1] + b"!"))
    s3.pipe(second, content[:-5])
    with pytest.raises(FormatError, match=r"00002\.safetensors: the file is truncated by 5"):
        digest(url)
    s3.rm(second)
    with pytest.raises(FormatError, match="which is missing"):
        digest(url)
    with pytest.raises(FileNotFoundError):
        digest(f"{url}-not")
    done = cli("hash", url, env={"AWS_SECRET_ACCESS_KEY": "WRONG-SECRET"})
    assert (done.returncode, done.stderr.count("\n"), "SECRET" in done.stderr) == (2, 1, False)


def test_every_command_reads_s3(upload, tmp_path):
    url = upload(VECTORS)
    vector = EXPECTED["mixed.safetensors"]
    assert (
        cli("sum", f"{url}/mixed.safetensors").stdout == f"{vector['sha256_file']}  {url}/mixed.safetensors\n"
    )
    assert rxhash.lora.inspect(f"{url}/adapter").adapter_sha256 == EXPECTED["adapter"]["adapter_sha256"]
    assert rxhash.lora.inspect(f"{url}/skyrl-init.tar.gz").manifest == digest(f"{url}/skyrl-init.tar.gz")
    assert (
        cli("tokens", "verify", f"{url}/tokens.npy", "--manifest", f"{url}/windows-legacy.json").returncode
        == 0
    )
    assert cli("parity", f"{url}/tokens.npy", VECTORS / "tokens.npy").returncode == 0
    frozen = upload(VECTORS.parent / "frozen")
    assert cli("log", f"{frozen}/watch-1.jsonl", f"{frozen}/watch-1.jsonl").returncode == 0
    assert rxhash.verify(f"{url}/mixed.safetensors", against=f"{frozen}/manifest-1.json").identical


def test_other_formats_through_fsspec():
    system = fsspec.filesystem("memory")
    torch.save({name: torch.from_numpy(array) for name, array in A.items()}, buffer := io.BytesIO())
    system.pipe(
        {"/torch/pytorch_model.bin": buffer.getvalue(), "/raw/ids.bin": np.arange(9, dtype="<u2").tobytes()}
    )
    assert digest("memory://torch") == digest(A)
    assert rxhash.token_digest("memory://raw/ids.bin", dtype="uint16") == rxhash.token_digest(range(9))
    with pytest.raises(RxhashError, match="nowhere"):
        digest("nowhere://bucket/model")


def hash_from(hub):
    """Run `rxhash hash` on the stand-in, with small ranges and with Xet left on."""
    code = f"""
import os, rxhash._cli, rxhash._io.connections, rxhash._io.inputs as inputs
os.environ.pop("HF_HUB_DISABLE_XET", None)
rxhash._io.connections.BACKOFF = 0
inputs.RANGE = {len(hub.content) // 100}
rxhash._cli.main()
"""
    return python("-c", code, "hash", "hf://org/model", env={"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_SECRET"})


@pytest.mark.parametrize("knows_accept", [True, False])
def test_the_ranges_of_a_xet_file_go_straight_to_the_storage(store, knows_accept):
    def expire():
        store.signature = "second" if len(store.requests) > 50 else "first"

    store.signature, store.after_reply = "first", expire
    store.put("blob", content := to_bytes(A))
    with serving(FakeHub(store, content, knows_accept)) as hub:
        done = hash_from(hub)
    assert done.stdout.startswith(str(digest(A))), done.stderr
    assert (len(store.requests) > 90, store.signature) == (True, "second")
    # Without an address in the metadata, each range that is under way at the expiry asks for one.
    assert hub.resolved == 2 if knows_accept else hub.resolved <= 2 + inputs.REQUESTS
    assert not any("SECRET" in str(headers) for headers in store.requests)


def test_a_busy_hub_is_waited_for(store):
    store.put("blob", content := to_bytes(A))
    with serving(FakeHub(store, content)) as hub:
        hub.refusals = {
            "/api/": [(503,)] * 7,
            "/tree/": [(503,)],
            "/org/": [(503,)] * 6 + [(429, {"Retry-After": "1"})],
        }
        assert hash_from(hub).stdout.startswith(str(digest(A)))
        assert not any(hub.refusals.values())
        for refusals, says in (
            ([(429, {"RateLimit": '"resolvers";r=0;t=900'})], "more than 300 s"),
            ([(503,)] * 8, "answered 503"),
            ([(401,)], "401"),
        ):
            hub.refusals = {"/org/": refusals}
            done = hash_from(hub)
            assert (done.returncode, says in done.stderr, refusals) == (2, True, [])


@pytest.fixture
def hub(store, monkeypatch):
    with serving(FakeHub(store, b"")) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def test_every_page_of_the_pinned_commit_is_listed(hub):
    hub.names = ["a", "b", "sub/c"]
    with locate("hf://org/model@v1").folder as folder:
        assert (folder.listing(""), folder.listing("sub/")) == ((["a", "b"], ["sub"]), (["c"], []))
    assert hub.routes[1:] == [f"/api/models/org/model/tree/{'a' * 40}"] * 3


@pytest.mark.parametrize(
    "address",
    [
        "hf://datasets/org/model@refs/convert/parquet/sub/c",
        "hf://org/model@refs/pr/1/sub/c",
        "hf://org/model@refs%2Fheads%2Fa/sub/c",
        "hf://spaces/org/model@refs/sub/c",
    ],
)
def test_a_revision_is_read_as_the_hubs_client_reads_it(hub, address):
    hub.names = ["sub/c"]
    theirs = parse_hf_uri(address)
    location = locate(address)
    location.folder.close()
    assert location.path == theirs.path_in_repo
    assert unquote(hub.routes[0]) == f"/api/{theirs.type}s/{theirs.id}/revision/{theirs.revision}"


class Bucket:
    """Answers as S3 does for one object, and is down for a while after the first range."""

    def __init__(self, files, outage):
        self.files, self.outage, self.ranges = files, outage, []

    def handle(self, request):
        if self.ranges and self.outage:
            self.outage -= 1
            return request.reply(b"<Error><Code>ServiceUnavailable</Code></Error>", 503)
        if request.command == "GET":
            self.ranges.append(request.headers["Range"])
        return self.files.handle(request)


def test_a_store_is_read_on_after_an_outage(store, monkeypatch):
    monkeypatch.setattr(connections, "BACKOFF", 0)
    monkeypatch.setattr(inputs, "REQUESTS", 1)
    store.put("models/m.safetensors", to_bytes(A))
    with serving(Bucket(store, outage=7)) as bucket:
        settings = {
            "endpoint_url": bucket.url,
            "anon": True,
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        monkeypatch.setitem(fsspec.config.conf, "s3", settings)
        assert digest("s3://models/m.safetensors") == digest(A)
        assert (bucket.outage, len(set(bucket.ranges))) == (0, len(bucket.ranges))
        with pytest.raises(RxhashError) as caught:
            digest("s3://me:SECRET@models/m.safetensors")
    assert "SECRET" not in str(caught.value)


def test_the_files_of_a_repository_share_a_connection_until_it_is_closed(store):
    store.put("blob", content := to_bytes(A))
    code = """
import os
from rxhash._io.opening import locate
folder = locate("hf://org/model").folder
files = [folder.open("model.safetensors").file for _ in range(3)]
counts = [len(os.listdir("/dev/fd"))]
for step in (lambda: [file.read(0, 9) for file in files], folder.close):
    step()
    counts.append(len(os.listdir("/dev/fd")))
print(*(count - counts[0] for count in counts))
"""
    with serving(FakeHub(store, content)) as hub:
        assert python("-c", code, env={"HF_ENDPOINT": hub.url}).stdout == "0 1 0\n"


def test_a_whole_file_is_checked_against_the_hubs_digest(store):
    content = to_bytes(A)
    with serving(FakeHub(store, content)) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_SECRET"}
        store.put("blob", content)
        assert cli("hash", "hf://org/model@v1", env=env).stdout.startswith(str(digest(A)))
        store.put("blob", content[:-1] + b"!")
        done = cli("hash", "hf://org/model", env=env)
        assert (done.returncode, done.stdout, "but the hub says" in done.stderr) == (2, "", True)
    assert not any("SECRET" in str(headers) for headers in store.requests)


@pytest.mark.hub
def test_the_hub(hub_model, tmp_path):
    folder = hub_model(MINILM)
    done = cli(
        "hash",
        f"hf://{MINILM}",
        f"hf://{MINILM}@{folder.name}/model.safetensors",
        env={"HF_HUB_CACHE": str(tmp_path)},
    )
    assert [line.split()[0] for line in done.stdout.splitlines()] == [str(digest(folder))] * 2
    assert not list(tmp_path.iterdir())
    assert diff(f"hf://{MINILM}@main", folder, include="pooler.*").identical
