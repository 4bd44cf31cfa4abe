"""The presets. Each lists the settings in which it departs from AT²PO; the docs have more."""

from typing import Any


def _clip(low: float, high: float) -> dict[str, float]:
    return {"clip_low": low, "clip_high": high}


_CHAINS: dict[str, Any] = {"chains": 16, "rounds": 0, "credit": "grpo", "aggregation": "token-mean"}
_PPO = _CHAINS | {"loss": "ppo"} | _clip(0.2, 0.2)
_EIGHT = _PPO | {"chains": 8}
_ARPO = _PPO | {"chains": 8, "rounds": 1, "branches": 8, "branching": "adaptive"}
_GIGPO = _EIGHT | {"credit": "state_group", "invalid_cost": 0.1, "kl_weight": 0.01}
_CRITIC = _EIGHT | {"credit": "critic", "loss": "turn"}
_OPD = _PPO | {"chains": 1, "credit": "none"}

PRESETS: dict[str, dict[str, Any]] = {
    "at2po": {},
    "atpo": {"chains": 22, "rounds": 0, "credit": "grpo"},
    "grpo": _PPO | {"kl_weight": 0.001},
    "dapo": _PPO | _clip(0.2, 0.28) | {"refills": 1, "length_buffer": 2000},
    "gspo": _CHAINS
    | _clip(3e-4, 4e-4)
    | {"loss": "sequence", "aggregation": "seq-mean-token-mean"},
    "arpo": _ARPO,
    "aepo": _ARPO
    | {"chains": 1, "branches": 15, "split_budget": True, "branch_damping": 0.05}
    | {"entropy_scaling": True, "keep_gradient": True},
    "tree_grpo": _PPO
    | {"chains": 2, "rounds": 1, "branches": 2, "branching": "subtree", "leaves_per_chain": 3}
    | {"credit": "subtree", "kl_weight": 0.001, "max_turns": 3},
    "igpo": _PPO | {"credit": "gain"},
    "a2tgpo": _CHAINS | {"credit": "turn_group", "clip_beta": 0.3},
    "infopo": _EIGHT | {"credit": "information"},
    "agentopsd": _EIGHT | {"credit": "belief", "kl_weight": 0.01},
    "gigpo": _GIGPO,
    "gagpo": _EIGHT | {"credit": "state_value", "loss": "turn", "kl_weight": 0.01},
    "gtpo": _EIGHT | {"credit": "return", "shaping": "likeness"},
    "mt_grpo": _EIGHT | {"credit": "turn_score"},
    "sampo": _GIGPO
    | _clip(0.003, 0.004)
    | {"divide_by_std": False, "loss": "turn", "aggregation": "turn-mean"}
    | {"refills": 2, "refill_after": 5},
    "flow_grpo": _EIGHT
    | _clip(0.2, 0.3)
    | {"credit": "state_group", "step_weight": 0.0, "rebuild_context": True}
    | {"kl_weight": 0.001, "max_turns": 3, "temperature": 0.7},
    "turn_ppo": _CRITIC | {"gamma": 0.99, "lam": 0.9},
    "steppo": _CRITIC | _clip(3e-4, 4e-4) | {"kl_weight": 0.001},
    "starpo_s": _PPO | _clip(0.2, 0.28) | {"keep_fraction": 0.25, "entropy_weight": 0.001},
    "scaling_inter": _EIGHT | {"turn_caps": "5,8,10", "max_turns": 10},
    "epo": _EIGHT | {"entropy_weight": 0.001, "corridor_penalty": 0.1},
    "bapo": _EIGHT | {"shaping": "abstention"},
    "replay_arpo": _EIGHT | _clip(0.2, 0.3) | {"replay": 8},
    "open_agentrl": _PPO | _clip(0.2, 0.28) | {"length_buffer": 4096, "max_turns": 16},
    "tl_grpo": _PPO
    | {"chains": 1, "rounds": 1, "branches": 3, "branching": "every_turn"}
    | {"credit": "sibling", "turns_once": True},
    "murphy": _PPO
    | {"chains": 4, "rounds": 1, "branches": 4, "branching": "failures"}
    | {"credit": "attempt", "turns_once": True},
    "seeupo": _EIGHT
    | {"credit": "batch", "loss": "turn", "last_turn_first": True, "kl_weight": 0.002},
    "opd": _OPD,
    "tcod": _OPD | {"steps_per_turn": 6},
    "rloo": _EIGHT | {"credit": "leave_one_out", "aggregation": "seq-mean-token-sum"},
    "dr_grpo": _EIGHT | {"divide_by_std": False, "aggregation": "seq-mean-token-sum-norm"},
    "cispo": _CHAINS | {"loss": "cispo", "clip_high": 3.0},
    "maxrl": _PPO | {"credit": "over_mean"},
    "appo": _EIGHT | {"credit": "tree", "loss": "future", "stage": "token_forks", "branches": 8},
    "t2po": _GIGPO | {"stage": "revise_turns"},
    "ipa": _CHAINS | {"chains": 8, "credit": "chunk", "loss": "chunk", "stage": "expert_starts"},
    "turn_opd": _OPD | {"aggregation": "seq-mean-token-mean", "stage": "turn_budget"},
    "dgpo": _OPD | {"stage": "guided_critic"},
    "dagger": _CHAINS
    | {"chains": 1, "credit": "imitation", "loss": "plain", "stage": "expert_labels"},
    "trace": {"chains": 8, "rounds": 0, "stage": "allocate"},
    "magrpo": {"chains": 4, "rounds": 0, "credit": "role", "loss": "plain"}
    | {"aggregation": "seq-mean-token-sum", "stage": "joint_actions"},
    "unitymas": _EIGHT | {"credit": "call"},
    "pooled": {"branching": "doubt", "credit": "rival"} | _clip(0.2, 0.2),
}

# The methods that need a loop or a task of their own. Each is experiments/systems/NAME.py.
RECIPES = {
    "actguide": "Shows a failed task the fewest reference actions, and trains without them.",
    "ahd_agent": "Designs a priority rule by trying some, and earns its gain over a baseline.",
    "archer": "Trains on stored transitions, by a critic with Q and V heads.",
    "city_agents": "Trains travellers and hidden advertisers against each other, by rounds of KTO.",
    "dynamic_planning": "Lets each turn choose whether to plan, and charges for plans.",
    "eapo_efficient": "Mixes in chains without tools, and charges for needless calls.",
    "eapo_expert": "Lets the policy consult an expert, who answers less and less often.",
    "epo_explicit": "Trains a strategist to give a frozen actor hints, by weighted imitation.",
    "hila": "Learns when to adopt an answer, write one or defer, and then from the expert.",
    "inspo": "Evolves a pool of instructions beside the policy.",
    "iterresearch": "Rebuilds each turn's context from a report, and discounts long episodes.",
    "klear_agentforge": "Trains one model on each domain apart, and merges the results.",
    "lspo": "Solves a game over clusters of utterances, and moves towards it by DPO.",
    "matpo": "Trains one model as a planner and as the workers that it starts.",
    "rise": "Teaches retries, by imitating attempts in proportion to their reward.",
    "sdpo": "Finds the decisive turns of a failure, and applies DPO to those alone.",
    "searchgym": "Trains on verified questions about a generated wiki, the simple ones first.",
    "sirius": "Fine-tunes each role on its part in successes and in repaired failures.",
    "slea_rl": "Shows each turn the stored experience that fits its observation.",
    "slim": "Audits a store of skills, retires useless ones and asks for missing ones.",
    "text_to_sql": "Trains on verified questions about generated tables, with execution feedback.",
    "toolverse": "Generates requests from a graph of tools, and credits each by itself.",
}
