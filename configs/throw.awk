# A thrown ball: prints its range and greatest height (m) and its flight time (s), each off by 5%.
function noise() { return exp(0.05 * sqrt(-2 * log(1 - rand())) * cos(2 * PI * rand())) }
BEGIN {
    PI = atan2(0, -1)
    srand(seed)
    up = speed * sin(angle * PI / 180)
    along = speed * cos(angle * PI / 180)
    time = 2 * up / 9.81
    print along * time * noise(), up * time / 4 * noise(), time * noise()
}
