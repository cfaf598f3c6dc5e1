import pytest
import torch
from support import BUDGET, WINDOW

from kvpop.data import Document, collate
from kvpop.export import Export, ExportConfig, write_export
from kvpop.hf.tiny import tiny_model
from kvpop.train.distiller import Distiller
from kvpop.train.recipe import Recipe


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Exports for the tiny Llama, by kind, each after a few steps of training."""
    folders = {}
    for kind in ("mlp", "mlstm"):
        torch.manual_seed(0)
        recipe = Recipe("tiny:llama", BUDGET, window=WINDOW, scorer=kind, scorer_width=16, memory_width=8)
        distiller = Distiller(recipe)
        optimizer = torch.optim.Adam(distiller.scorer.parameters(), 1e-2)
        for _ in range(8):
            optimizer.zero_grad()
            distiller(collate([[Document("", torch.randint(3, 259, (96,)), None)]]))["loss"].backward()
            optimizer.step()
        config = ExportConfig(
            backbone=distiller.identity, scorer=recipe.scorer_config(), budget=recipe.even_budget()
        )
        folders[kind] = tmp_path_factory.mktemp(kind)
        write_export(Export(config, distiller.scorer), folders[kind])
    return folders


@pytest.fixture(params=["mlp", "mlstm", "random"])
def policy(request, trained):
    return trained.get(request.param, request.param)
