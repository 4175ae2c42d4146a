from tests import support
from tests.support import TOY


def test_the_decoding_thread_uses_the_second_gpu(toy, gpu, serve):
    wanted = support.words(support.run(support.toy_engine(toy), [9, 88, 8], 12).tokens)
    models = support.load_models(TOY / "target", device="cuda:1")
    server = serve(models, ea_model_path=TOY / "eagle1", tree="chain", levels=2)
    assert server.complete("t9 t88 t8", temperature=0).choices[0].text.strip() == wanted
    assert models.graphs.fault is None
    assert gpu.recorder.replays > gpu.recorder.captures
