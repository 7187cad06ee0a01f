/* `tcp listen PORT READY_FILE COUNT` greets COUNT callers; `tcp call HOST PORT` prints the greeting. */
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (argc == 5 && strcmp(argv[1], "listen") == 0) {
        struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
        if (bind(fd, (struct sockaddr *)&any, sizeof any) || listen(fd, 16) || !fopen(argv[3], "w")) return 1;
        for (int left = atoi(argv[4]); left > 0; left--) {
            int caller = accept(fd, NULL, NULL);
            if (write(caller, "hello\n", 6) != 6) return 2;
            close(caller);
        }
        return 0;
    }
    struct addrinfo hints = {.ai_family = AF_INET}, *found;
    char greeting[7] = "";
    if (argc != 4 || getaddrinfo(argv[2], argv[3], &hints, &found)) return 3;
    if (connect(fd, found->ai_addr, found->ai_addrlen) || read(fd, greeting, 6) != 6) return 4;
    return fputs(greeting, stdout) < 0;
}
