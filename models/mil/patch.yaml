# The same classifier, which a study scores tile by tile.
like: avgpool
scored_by: tile
