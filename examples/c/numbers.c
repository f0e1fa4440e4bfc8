int gcd(int a, int b) {
    return b ? gcd(b, a % b) : a;
}

int is_prime(int number) {
    for (int factor = 2; factor <= number / factor; factor++)
        if (number % factor == 0)
            return 0;
    return number > 1;
}

unsigned long power(unsigned long base, unsigned exponent) {
    unsigned long result = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1)
            result *= base;
    return result;
}
