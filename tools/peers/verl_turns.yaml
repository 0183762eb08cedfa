- name: turns
  _target_: verl_turns.TurnsLoop
