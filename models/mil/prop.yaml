# The same classifier; a bag gets the share of its tiles called positive, at the Youden threshold of validation tiles.
like: avgpool
network:
  count_votes: true
