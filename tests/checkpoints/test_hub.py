"""Hub ids, through the real client against a small Hub of our own on loopback."""

import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

import jaxvae
from jaxvae.checkpoints._read import read_checkpoint
from tests import reference
from tests.checkpoints.layouts import (
    assert_same_tensors,
    in_original_layout,
    narrow_config,
    narrow_weights,
    write_folder,
    write_shards,
)

REPO = "owner/model"
FIRST, SECOND = "1" * 40, "2" * 40


class Hub(http.server.HTTPServer):
    """Serves one repository, whose commits are the folders under `root`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.branches, self.downloads = root, {"main": FIRST}, []
        self.after_download = lambda: None
        self.is_mirror, self.refusal = False, None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).removeprefix("/api/models")
        if path.count("/") < 4:
            return self.answer(404)
        _, owner, name, verb, revision, *file = path.split("/")
        commit = self.server.branches.get(revision, revision)
        folder = self.server.root / commit
        if f"{owner}/{name}" != REPO:
            return self.answer(404, {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"})
        if self.server.refusal:
            return self.answer(401, {"X-Error-Code": self.server.refusal})
        if not folder.is_dir():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            entries = [{"type": "file", "path": path, "size": 1, "oid": commit} for path in files]
            return self.answer(200, body=json.dumps(entries).encode())
        if not folder.joinpath(*file).is_file():
            return self.answer(
                404, {} if self.server.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        body = folder.joinpath(*file).read_bytes()
        if self.command == "GET":
            self.server.downloads.append("/".join(file))
            self.server.after_download()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        (server.root / FIRST).mkdir(parents=True)
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_only_the_vaes_files_are_downloaded_and_only_once(hub, monkeypatch):
    vae = write_folder(hub.root / FIRST / "vae")
    for other in ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors", "../model_index.json"):
        (vae / other).write_text("not needed")
    shutil.copytree(vae, vae.parent / "transformer")
    for prepare in (lambda: None, lambda: None, lambda: go_offline(monkeypatch)):
        prepare()
        checkpoint = read_checkpoint(REPO)
        assert checkpoint.config == narrow_config("wan2.1")
        assert_same_tensors(checkpoint.tensors, narrow_weights("wan2.1"))
    assert hub.downloads == ["vae/config.json", "vae/diffusion_pytorch_model.safetensors"]


@pytest.mark.slow
def test_a_class_without_a_family_is_translated_and_its_repositorys_code_is_left_there(hub):
    from tests.translation.autoencoders import small_vq_model, torch_decode

    module, z = small_vq_model(), reference.random(1, 3, 5, 3)
    module.save_pretrained(hub.root / FIRST / "vqvae")
    (hub.root / FIRST / "vqvae" / "modeling.py").write_text("raise SystemExit")
    reference.assert_exact(jaxvae.load(REPO, subfolder="vqvae").decode(z), torch_decode(module, z))
    assert hub.downloads == ["vqvae/config.json", "vqvae/diffusion_pytorch_model.safetensors"]


def test_a_mirror_whose_404_has_no_error_code(hub):
    hub.is_mirror = True
    write_folder(hub.root / FIRST)
    assert_same_tensors(read_checkpoint(REPO).tensors, narrow_weights("wan2.1"))


def test_revision_subfolder_and_sharded_variant(hub, monkeypatch):
    hub.branches["v2"] = SECOND
    folder = write_folder(hub.root / SECOND / "parts" / "coder", name=None)
    shards = write_shards(
        folder, narrow_weights("wan2.1"), "diffusion_pytorch_model.safetensors.index.fp16.json", ".fp16"
    )
    options = {"revision": "v2", "subfolder": "parts/coder", "variant": "fp16"}
    assert_same_tensors(read_checkpoint(REPO, **options).tensors, narrow_weights("wan2.1"))
    assert hub.downloads[2:] == [f"parts/coder/{shard}" for shard in shards]
    go_offline(monkeypatch)
    assert_same_tensors(read_checkpoint(REPO, **options).tensors, narrow_weights("wan2.1"))


def test_all_files_come_from_one_commit(hub):
    write_folder(hub.root / FIRST)
    write_folder(hub.root / SECOND, "wan2.2")
    hub.after_download = lambda: hub.branches.update(main=SECOND)
    assert_same_tensors(read_checkpoint(REPO).tensors, narrow_weights("wan2.1"))


def test_the_authors_repository(hub, monkeypatch):
    root = hub.root / FIRST
    (root / "config.json").write_text('{"_class_name": "WanModel"}')
    (root / "diffusion_pytorch_model.safetensors").write_text("the denoiser")
    save_file(in_original_layout("wan2.1", narrow_weights("wan2.1")), root / "Wan2.1_VAE.safetensors")
    assert_same_tensors(read_checkpoint(REPO).tensors, narrow_weights("wan2.1"))
    assert hub.downloads == ["config.json", "Wan2.1_VAE.safetensors"]
    go_offline(monkeypatch)
    assert_same_tensors(read_checkpoint(REPO).tensors, narrow_weights("wan2.1"))


def test_a_file_not_named_like_a_vae_is_downloaded_only_on_request(hub):
    save_file(narrow_weights("wan2.1"), hub.root / FIRST / "everything.safetensors")
    with pytest.raises(FileNotFoundError, match="filename="):
        read_checkpoint(REPO)
    assert hub.downloads == []
    assert_same_tensors(read_checkpoint(REPO, filename="everything.safetensors").tensors, narrow_weights("wan2.1"))


def test_an_unsupported_vae_is_refused_before_its_weights_are_downloaded(hub):
    (write_folder(hub.root / FIRST / "vae") / "config.json").write_text('{"_class_name": "AutoencoderKLMochi"}')
    with pytest.raises(ValueError, match="AutoencoderKLMochi"):
        read_checkpoint(REPO)
    assert hub.downloads == ["vae/config.json"]


@pytest.mark.parametrize(
    ("repo", "options", "error", "message"),
    [
        ("owner/typo", {}, FileNotFoundError, "owner/typo is neither a local path nor a repository"),
        ("owner/gated", {}, ValueError, "gated.*hf auth login"),
        (REPO, {"revision": "v9"}, FileNotFoundError, "no revision 'v9'"),
        (REPO, {"filename": "vae.pth"}, FileNotFoundError, "has no file vae.pth"),
    ],
)
def test_what_the_hub_refuses(hub, repo, options, error, message):
    with pytest.raises(error, match=message):
        read_checkpoint(repo, **options)


@pytest.mark.parametrize(("refusal", "message"), [("GatedRepo", "gated"), ("RepoNotFound", "If it is private")])
@pytest.mark.parametrize("place", ["vae", ".", "a bare file"])
def test_a_model_that_is_whole_in_the_cache_needs_no_token(hub, tmp_path, place, refusal, message):
    if place == "a bare file":
        save_file(narrow_weights("wan2.1"), hub.root / FIRST / "Wan2.1_VAE.safetensors")
    else:
        write_folder(hub.root / FIRST / place)
    read_checkpoint(REPO)
    hub.refusal = refusal
    assert_same_tensors(read_checkpoint(REPO).tensors, narrow_weights("wan2.1"))
    next((tmp_path / "cache").rglob("*.safetensors")).unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=f"{message}.*hf auth login"):
        read_checkpoint(REPO)


def test_offline_with_nothing_cached(hub, monkeypatch):
    go_offline(monkeypatch)
    with pytest.raises(FileNotFoundError, match="not in the cache, and the Hub did not give it"):
        read_checkpoint(REPO)


def test_offline_the_cached_variant_is_named(hub, monkeypatch):
    write_folder(hub.root / FIRST / "vae", name="diffusion_pytorch_model.fp16.safetensors")
    read_checkpoint(REPO, variant="fp16")
    go_offline(monkeypatch)
    with pytest.raises(FileNotFoundError, match=r"fp16\.safetensors: choose with variant=.*offline"):
        read_checkpoint(REPO)
