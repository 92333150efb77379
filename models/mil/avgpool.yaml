# A linear classifier of tiles that inherit their patient's label; a bag gets its tiles' mean probability.
like: mean
architecture: tile_vote
network:
  count_votes: false
