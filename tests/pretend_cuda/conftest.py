import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model that loads as a real one does, which is when transformers swaps in kernels."""
    from kvpop.hf.tiny import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def hub_kernels(monkeypatch):
    """The names of the layers that the Hub is asked for. It has none of them."""
    asked = []

    def load(repository):
        asked.append(repository.layer_name)
        raise FileNotFoundError(repository.layer_name)

    monkeypatch.setattr("kernels.LayerRepository.load", load)
    return asked
