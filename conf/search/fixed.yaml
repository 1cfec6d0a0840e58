mode: fixed
