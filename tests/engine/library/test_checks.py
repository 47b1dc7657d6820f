import pytest

from engine.library.checks import Problem, is_right

COUNTDOWN = "3 * 8 + 1", {"numbers": [1, 3, 8], "target": 25}
PUZZLE = "6 * 4 * 1 * 1", {"numbers": [1, 1, 4, 6], "target": 24, "operators": ["*", "-"]}
INTEGRAL = "x**2 + sin(x) + C", {"variable": "x", "integrand": "2*x + cos(x)"}
PRODUCT = "x**2 - y**2", {"variables": ["x", "y"]}
SURVO = "1 4 5\n3 2 5\n4 6 10", {"puzzle": [[0, 0, 5], [0, 0, 5], [4, 6, 10]], "candidate_numbers": [1, 2, 3, 4]}
CUBE = "U' R'", {"cube_size": 4, "scramble_moves": "2R U"}
QUEENS = "Q _\n_ Q", {"valid_answers": ["Q _\n_ Q", "_ Q\nQ _"]}


@pytest.mark.parametrize(
    ("task", "expected", "right", "wrong"),
    [
        (
            "chain_sum",
            "1200",
            ["1,200", "+1200.0", " 1200.\n", "1.2e3"],
            ["-1200", "12000", "120", "1200 1200", "12,00"],
        ),
        ("chain_sum", "-4", ["−4"], ["4", "- -4"]),
        ("base_conversion", "1e3", ["1E3"], ["1000"]),
        ("base_conversion", "1000", ["1000"], ["1e3"]),
        ("game_of_life_halting", "True", ["true", "True."], ["False", "True False"]),
        ("rotate_matrix", "1 2\n3 4", ["1  2 \r\n\n3 4"], ["1 2 3 4", "12\n34", "1 2\n3 4\n0"]),
        ("number_sorting", "['1.0', '2.5']", ["[1, 2.50]", '["1.0",\n "2.5"]'], ["[1.5, 2.5]", "[2.5, 1]"]),
        ("word_sorting", "Zoo, apple", ["Zoo,apple"], ["zoo, apple", "Zoo, apple, pear"]),
        ("word_sequence_reversal", "a, Small", ["a,Small", "a, Small."], ["a, small", "A, Small", "Small, a"]),
        ("string_manipulation", "cab", ["cab", "'cab'"], ["Cab", "CAB"]),
        ("fraction_simplification", r"$\frac{1}{2}$", ["1/2", r"\dfrac{1}{2}"], ["2/4", "0.5"]),
        ("prime_factorization", "2 × 2 × 3", ["3*2*2"], ["4 × 3", "12"]),
        ("complex_arithmetic", "-15.0 + 3.0i", ["-15+3i"], ["-15 - 3i", "-15"]),
        ("coin_flip", "0.0009765625", ["1/1024", "0.000977"], ["0", "0.001", "1/0"]),
        ("power_function", "-1.37e-03", ["-1.37e-3", "-0.0013675"], ["-1.38e-3", "1.37e-3"]),
        ("polynomial_equations", "-3.625, 0.0", ["0, -3.6250"], ["0", "-3.625, 0, 1"]),
        ("advanced_geometry", "(4.051, -5.487)", ["(4.052,-5.487)"], ["(4.051, 5.487)"]),
        ("knights_knaves", "A is a sage, and B is a fool.", ["B is a fool, A is a sage"], ["A is a sage"]),
        ("time_intervals", "5 days", ["5"], ["6 days"]),
        (
            "countdown",
            COUNTDOWN,
            ["1+8×3", "(8*3) + 1 = 25"],
            ["25", "3*8", "3*8+1*1", "3*8+1**1", "8*3+1 = 24", "3*8-1"],
        ),
        ("puzzle24", PUZZLE, ["(4*1)*(6*1)"], ["6*4+1-1", "8*3*1*1", "6*4*1.1"]),
        ("simple_integration", INTEGRAL, ["sin(x) + x^2", "x*x + sin(x) + 7"], ["2*x + cos(x)", "x**2", "C"]),
        ("polynomial_multiplication", PRODUCT, ["-y*y + x**2"], ["(x - y)*(x + y)", "x**2 + y**2", "0"]),
        ("survo", SURVO, [], ["2 3 5\n2 3 5\n4 6 10", "4 1 5\n3 2 5\n7 3 10"]),
        ("rubiks_cube", CUBE, ["U' 2R'", "U U2 2R'"], ["U' R'", "U'"]),
        ("n_queens", QUEENS, ["_ Q\nQ _"], ["Q Q\n_ _"]),
        ("futoshiki", "1 < 2\n∧\n2   1", ["1 2\n2 1"], ["2 1\n1 2"]),
    ],
)
def test_any_right_answer_passes_and_a_near_one_does_not(task, expected, right, wrong):
    problem = Problem(task, "", *(expected if isinstance(expected, tuple) else (expected, {})))
    assert [text for text in right + wrong if is_right(text, problem)] == right
