"""Recognise a config that was written for another trainer."""

import re

# What the statements of each trainer's files begin with or refer to. None of it is ours.
_MARKS = {
    "Trax": r"(import|include) ['\"]?(trax|tensor2tensor)\b|@(trax|tensor2tensor)\."
    r"|(RLTask|train_rl\.(trainer_class|max_timestep|light_rl\w*|random_seed|\w+_batch_size))\b"
    r"|PPO\.(n_optimizer_steps|policy_and_value_\w+|lambda_|eval_every_n|max_timestep\w*)\b",
    "Dopamine": r"(import|include) ['\"]?dopamine\b|Runner\.(num_iterations|training_steps)\b"
    r"|\w*(DQN|Rainbow|Quantile|SAC)Agent\.|create_(agent|runner)\.",
    "TF-Agents": r"(import|include) ['\"]?tf_agents\b|train_eval\.",
    "ALF": r"(import|include) ['\"]?alf\b|TrainerConfig\.",
    "the RL Zoo": r"n_timesteps *:|policy *: *['\"]?\w+Policy",
}


def hint_for(text: str) -> str:
    """A sentence to append to an error, if the text is another trainer's, or else nothing."""
    code = re.sub(r"#.*", "", text)
    for trainer, marks in _MARKS.items():
        if re.search(rf"(?<![\w.'\"])({marks})", code):
            return (
                f"\nThis config seems to be written for {trainer}, whose names do not carry over. "
                "See docs/migrating.md, and start from one of ours, such as ppo_cartpole.gin."
            )
    return ""
