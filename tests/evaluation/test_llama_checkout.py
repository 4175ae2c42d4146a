"""Converting models for llama.cpp, with a stand-in for its converter."""

from pathlib import Path

from eagle.evaluation.peers.llama_server import LlamaCheckout

CONVERTER = "import sys; open(sys.argv[-1], 'w').write(sys.argv[1])"


def test_two_models_whose_folders_have_one_name_get_a_file_each(tmp_path):
    programs = Path("llama.cpp/build/bin")
    programs.mkdir(parents=True)
    (programs / "llama-server").touch()
    (programs / "llama-quantize").touch()
    Path("llama.cpp/convert_hf_to_gguf.py").write_text(CONVERTER)

    checkout = LlamaCheckout(Path("llama.cpp"), tmp_path)
    files = [checkout.gguf(Path(model)) for model in ("big/final", "small/final")]
    assert [file.read_text() for file in files] == ["big/final", "small/final"]
