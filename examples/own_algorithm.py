"""An algorithm of one's own. Train with `--plugins examples/own_algorithm.py --algorithm.name ranked`."""

from turngym.rl import Algorithm, register_advantage, register_algorithm


@register_advantage
def ranked(batch, config):
    """The share of its group that an episode beats, less the share that beats it.  -> [B]"""
    rewards, same = batch.episode_rewards, batch.groups[:, None] == batch.groups
    return config.scale * ((rewards[:, None] - rewards).sign() * same).sum(1) / same.sum(1)


register_algorithm(Algorithm("ranked", advantage="ranked", loss="cispo", defaults={"scale": 2.0}))
