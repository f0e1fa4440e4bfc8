#include <ctype.h>
#include <stdlib.h>
#include <string.h>

int count_words(const char *text) {
    int words = 0;
    for (int inside = 0; *text; text++) {
        int letter = !isspace((unsigned char)*text);
        words += letter && !inside;
        inside = letter;
    }
    return words;
}

void reverse(char *text) {
    for (size_t left = 0, right = strlen(text); left + 1 < right; left++, right--) {
        char held = text[left];
        text[left] = text[right - 1];
        text[right - 1] = held;
    }
}

char *repeat(const char *text, int times) {
    size_t length = strlen(text);
    char *result = calloc(length * times + 1, 1);
    for (int i = 0; result && i < times; i++)
        memcpy(result + i * length, text, length);
    return result;
}
