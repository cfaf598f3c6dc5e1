import torch

from kvpop.kernels import CACHE_LINE, LayerSlots, PageSpec, Quantizer, Requests
from kvpop.kernels.paged.spec import ALL_SLOTS, FULL_PRECISION_SLOTS, QUANTIZED_SLOTS


def test_layers_of_different_shapes_share_a_page_without_overlap():
    layers = [
        LayerSlots([5, 8], 2, 6, torch.bfloat16, Quantizer(4, 1)),
        LayerSlots([7], 3, 16, torch.float32),
        LayerSlots([4, 4, 9], 4, 10, torch.bfloat16, Quantizer(8, 0)),
    ]
    spec = PageSpec(layers, {"sums": torch.zeros(3)})
    pages = torch.zeros(2, spec.nbytes, dtype=torch.uint8)
    views = [view for layer in spec.layers for name in layer.fields for view in layer.head_views(pages, name)]
    views += [spec.regions["sums"].view(pages)]
    for number, view in enumerate(views):
        view.fill_(number)
    assert all((view == number).all() for number, view in enumerate(views))
    assert spec.nbytes % CACHE_LINE == 0
    assert set(spec.regions) == {"positions", "sums"}
    assert spec.first_rows("positions") == [[0, 5], [13], [20, 24, 28]]


def test_the_kernels_table_gives_each_heads_rows_in_each_tier():
    slots = LayerSlots([5, 8], 2, 16, torch.bfloat16, Quantizer(4, 1))
    segments = slots.segments("cpu")
    assert segments[:, ALL_SLOTS].tolist() == [[0, 5], [5, 8]]
    assert segments[:, FULL_PRECISION_SLOTS].tolist() == [[0, 3], [3, 3]]
    assert segments[:, QUANTIZED_SLOTS].tolist() == [[0, 2], [2, 5]]
    assert slots.slot_bytes == 16 + 2 * 2 + 4 + 4


def test_requests_give_back_their_columns_by_name():
    names = ("protected", "seen", "count", "start", "page")
    columns = {name: torch.tensor([number, 10 + number]) for number, name in enumerate(names)}
    requests = Requests.of(**columns, longest=12)
    assert all(getattr(requests, name).tolist() == column.tolist() for name, column in columns.items())
