"""Where a graph is in pieces, or would be after one failure."""

from collections.abc import Collection, Iterator, Mapping


def weak_pieces(graph: Mapping[int, Collection[int]]) -> Iterator[tuple[list[int], int]]:
    """Each set of vertices that hangs on one other vertex, with that vertex; 0 if it hangs on none.

    This is Hopcroft and Tarjan's depth-first search for articulation points, without recursion.
    """
    order: list[int] = []
    place: dict[int, int] = {}
    highest: dict[int, int] = {}  # the earliest place that a vertex's subtree has an edge to
    for start in graph:
        if start in place:
            continue
        place[start] = highest[start] = len(order)
        order.append(start)
        stack = [(start, iter(graph[start]))]
        while stack:
            vertex, edges = stack[-1]
            other = next(edges, None)
            if other is None:
                stack.pop()
                if stack:
                    parent = stack[-1][0]
                    highest[parent] = min(highest[parent], highest[vertex])
                    is_first_subtree = place[vertex] == place[start] + 1
                    if highest[vertex] >= place[parent] and not is_first_subtree:
                        yield order[place[vertex] :], parent
            elif other in place:
                highest[vertex] = min(highest[vertex], place[other])
            else:
                place[other] = highest[other] = len(order)
                order.append(other)
                stack.append((other, iter(graph[other])))
        if place[start]:
            yield order[place[start] :], 0
