# A linear tile classifier whose highest-scoring tile speaks for the bag.
like: mean
architecture: max_pool
