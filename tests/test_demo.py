from ortgrad import demo


def test_the_digits_cnn_learns():
    assert demo.train(epochs=10, device="cpu") > 0.97
