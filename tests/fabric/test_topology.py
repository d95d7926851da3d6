import pytest

from cnf_jax.fabric.topology import STEM, Edge, Node, Topology, count_full_scales, create_trellis_edges


def create_topology(layers, scales, output):
    return Topology((8, 8, 1), (2,) * scales, create_trellis_edges(layers, scales, output))


@pytest.mark.parametrize(("layers", "scales"), [(2, 1), (2, 3), (3, 2), (8, 6), (16, 9)])
def test_trellis_edge_count(layers, scales):
    for output in (0, scales - 1):
        assert len(create_trellis_edges(layers, scales, output)) == (layers - 1) * (3 * scales - 2) + 2 * (scales - 1)


def test_sizes_round_up():
    assert [count_full_scales(size) for size in [(1,), (28, 28), (32, 32), (33, 2), (250, 250)]] == [1, 6, 6, 7, 9]
    sizes = Topology((28, 5, 1), (2,) * 6, create_trellis_edges(2, 6, 5)).sizes
    assert sizes == ((28, 5), (14, 3), (7, 2), (4, 1), (2, 1), (1, 1))


def test_identical_layers_form_one_group():
    assert [group.layers for group in create_topology(8, 4, 3).layer_groups] == [range(1), range(1, 7), range(7, 8)]
    assert [group.layers for group in create_topology(2, 4, 3).layer_groups] == [range(1), range(1, 2)]


@pytest.mark.parametrize(("output", "order"), [(3, [0, 1, 2, 3]), (0, [3, 2, 1, 0])])
def test_last_layer_executes_output_node_last(output, order):
    assert [node.scale for node in create_topology(3, 4, output).layer_groups[-1].nodes] == order


@pytest.mark.parametrize("output", [0, 3])
def test_count_paths_matches_enumeration(output):
    topology, output_node = create_topology(4, 4, output), Node(3, output)

    def count_paths_from(node):
        targets = [edge.target for edge in topology.edges if edge.source == node]
        return 1 if node == output_node else sum(map(count_paths_from, targets))

    assert topology.count_paths(output_node) == count_paths_from(STEM) > 50


def test_chain_topology_has_one_path():
    nodes = [STEM, Node(1, 0), Node(2, 0), Node(3, 1)]
    chain = Topology((8, 8, 1), (2, 2), frozenset(map(Edge, nodes, nodes[1:])))
    assert chain.nodes == tuple(nodes) and chain.count_paths(nodes[-1]) == 1
    assert [len(group.layers) for group in chain.layer_groups] == [1, 2, 1]
